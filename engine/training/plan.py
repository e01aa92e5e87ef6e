"""Everything that is read and checked before a worker starts."""

import datetime
import hashlib
import os
from dataclasses import dataclass
from typing import Any

from engine.core.errors import InputError
from engine.data.rows import Header, digest, is_rendered, read_header
from engine.formats.pack import Pack, load_pack
from engine.models.checkpoint import ADAPTER, Card, Checkpoint, base_model, fingerprint, placed, read_card
from engine.models.context import load_config
from engine.models.plan import DEFAULT_CONTEXT
from engine.training.importing import imported_header
from engine.training.output import TrainingFolder
from engine.training.samples import Tokenising, TrainingData
from engine.training.settings import LearnerSettings, TrainSettings
from engine.training.zero import Settings, deepspeed_config, read_config, reconcile

_ROPE_FIELDS = ("rope_parameters", "max_position_embeddings")


@dataclass(frozen=True, slots=True, kw_only=True)
class LearnerPlan:
    """`own_config` is the user's DeepSpeed JSON. `identity` is what a resumed run must share with its start."""

    settings: LearnerSettings
    checkpoint: Checkpoint
    card: Card
    pack: Pack
    own_config: dict[str, Any]
    output: TrainingFolder
    identity: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingPlan(LearnerPlan):
    """`files` are those to train and to validate on. A data set among them has yet to be written with the `header`."""

    settings: TrainSettings
    header: Header
    files: list[str]
    tokenising: Tokenising

    @property
    def kind(self) -> str:
        """SFT has "rows", and DPO "pairs"."""
        return self.header.kind

    def corpus(self, train: list[Any], validation: list[Any] | None = None) -> TrainingData:
        """From the tables of `files`. Raises `InputError` if nothing is left to learn from, or to validate on."""
        settings = self.settings
        corpus = TrainingData.split(train, validation or [], fraction=settings.eval_fraction, seed=settings.seed)
        for path, kept in ((settings.data_path, corpus.train), (settings.eval_data_path, corpus.validation)):
            if path and not len(kept):
                raise InputError(
                    f"{path}: no supervised token is left, since every row has over {self.tokenising.limit} tokens; "
                    "raise --model_max_length"
                )
        return corpus


def make_plan(settings: TrainSettings) -> TrainingPlan:
    """Raises `InputError`, and writes nothing."""
    model, data, folder = settings.model_name_or_path, settings.data_path, settings.output_dir
    if not (model and data and folder):
        raise InputError("--model, --data and --output are needed")
    settings, own = reconciled(settings)
    output = TrainingFolder(folder)
    checkpoint = _checkpoint(model, settings)
    settings = fitted_to(checkpoint, settings, output)
    adapter = checkpoint.lora_path
    weights = fingerprint(checkpoint.path) + (f" + {fingerprint(adapter, ADAPTER)}" if adapter else "")
    header = _header(data, model, settings)
    assert header.pack
    limit, card = plan_card(checkpoint, header.format, header.today)
    tokenising = Tokenising(path=checkpoint.path, identity=weights, format=header.format, limit=limit)
    template = tokenising.encoder.tokenizer.hf.chat_template
    if header.template not in (None, digest(str(template))):
        raise InputError(f"{data}: its rows use another chat template than {model}; preprocess with this --model")
    identity = settings.pinned() | {
        "model": weights,
        "data": _file_digest(data),
        "eval_data": settings.eval_data_path and _file_digest(settings.eval_data_path),
        "prompt_pack": digest(header.pack.identity()),
        "deepspeed": digest(repr(own)),
    }
    return TrainingPlan(
        settings=settings,
        header=header,
        files=[path for path in (data, settings.eval_data_path) if path],
        checkpoint=checkpoint,
        tokenising=tokenising,
        card=card,
        pack=header.pack,
        own_config=own,
        output=output,
        identity=identity,
    )


def reconciled(settings: Settings) -> tuple[Settings, dict[str, Any]]:
    """The settings with what the user's DeepSpeed JSON decides, and that JSON. Raises `InputError`."""
    if settings.local and (settings.num_workers or 1) > 1:
        raise InputError("--local trains with one worker; leave it out to use --num_workers")
    own = read_config(settings.deepspeed) if settings.deepspeed else {}
    settings = reconcile(settings, own)
    deepspeed_config(settings, own | {"train_batch_size": "auto"}, workers=1, steps=1, hidden_size=1)
    return settings, own


def fitted_to(checkpoint: Checkpoint, settings: Settings, output: TrainingFolder) -> Settings:
    """An adapter is trained further. Raises `InputError`."""
    if any(map(output.would_replace, filter(None, (checkpoint.path, checkpoint.lora_path)))):
        raise InputError("--output is the folder of the model that is trained; choose another")
    cache = settings.cache_dir and os.path.abspath(os.path.expanduser(settings.cache_dir))
    settings = settings.model_copy(update={"lora": settings.lora or bool(checkpoint.lora_path), "cache_dir": cache})
    if not settings.lora and any(name.startswith("lora_") for name in settings.model_fields_set):
        raise InputError("a --lora_… setting is given without --lora")
    return settings


def _header(path: str, model: str, settings: TrainSettings) -> Header:
    rendered = is_rendered(path)
    header = read_header(path) if rendered else imported_header(path, model, settings.prompt_pack)
    if settings.eval_data_path and is_rendered(settings.eval_data_path):
        other = read_header(settings.eval_data_path)
        if (other.kind, other.format) != (header.kind, header.format):
            raise InputError(
                f"{settings.eval_data_path}: it holds {other.format} {other.kind}, "
                f"and the training file {header.format} {header.kind}"
            )
    if settings.prompt_pack and rendered:
        return header.model_copy(update={"pack": load_pack(settings.prompt_pack)})
    if not header.pack:
        raise InputError(f"{path}: its wording is not ToolLLaMA's; name the pack to serve with in --prompt_pack")
    return header


def _checkpoint(model: str, settings: TrainSettings) -> Checkpoint:
    base, earlier = base_model(model), read_card(model)
    return Checkpoint(
        path=placed(base or model),
        lora_path=placed(model) if base else None,
        max_length=settings.model_max_length or (earlier.context if earlier else DEFAULT_CONTEXT),
        source_length=settings.source_model_max_length,
        stretch=bool(settings.model_max_length or settings.source_model_max_length),
    )


def plan_card(checkpoint: Checkpoint, format: str, today: datetime.date | None) -> tuple[int, Card]:
    """The limit of a row, and the export's card. A low limit does not shorten the context that is served."""
    config, limit = load_config(checkpoint)
    plain, context = load_config(Checkpoint(path=checkpoint.path, max_length=DEFAULT_CONTEXT))
    before, after = ({name: getattr(c.get_text_config(), name, None) for name in _ROPE_FIELDS} for c in (plain, config))
    if before != after:
        context = after["max_position_embeddings"] or limit
    elif earlier := read_card(checkpoint.lora_path or checkpoint.path):
        context = earlier.context
    rope = after if before != after else {}
    return limit, Card(format=format, context=max(context, limit), rope=rope, today=today)


def _file_digest(path: str) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
