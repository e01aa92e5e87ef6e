"""A model's folder: its copy on this machine, the identity of its weights, and what a training says about it."""

import datetime
import hashlib
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock
from pydantic import BaseModel, JsonValue

from engine.core.errors import InputError, one_line, validated, without_keys
from engine.core.files import read_object
from engine.core.folder import Folder, StorageError
from engine.core.model import WEIGHTS
from engine.formats.pack import Pack

#: What training leaves beside a model.
_LEFT_BEHIND = ("checkpoints", "tensorboard", "samples", WEIGHTS)
_WEIGHTS = (".safetensors", ".bin")
_SAMPLES = 16
_SAMPLE_BYTES = 1 << 16
CARD, PACK, ADAPTER = "toolgrove.json", "prompt_pack.yaml", "adapter_config.json"


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "toolgrove", name)


def placed(model: str) -> str:
    """A folder by its absolute path, which a worker with another working folder finds too."""
    return os.path.abspath(model) if os.path.isdir(model) else model


def on_disk(model: str) -> str:
    """A hub name or a path as it is, and for a URI a local copy. The copy is made again when a file there changes."""
    if "://" not in model:
        return model
    if without_keys(model) != model:
        raise InputError("a model's URI is stored with its results, so give the store's keys in the environment")
    folder = Folder(model)
    if folder.local:
        return folder.name
    entries = folder.walk(skip=lambda name: name in _LEFT_BEHIND or os.path.basename(name).startswith("."))
    files = {name: (entry.size, entry.mtime_ns) for name, entry in sorted(entries)}
    if not files:
        raise InputError(f"{folder.name}: no such model folder")
    key = hashlib.sha256(ascii((folder.name, files)).encode()).hexdigest()[:16]
    copy = cache_folder("models") / key
    partial = copy.with_suffix(".partial")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock")):
            if not copy.is_dir():
                for name in files:
                    folder.download(name, partial / name)
                partial.rename(copy)
    except (OSError, StorageError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise StorageError(f"{folder.name} cannot be copied to {copy.parent}: {error}") from None
    return str(copy)


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """`source_length` is the context that the base model was trained with; None reads it from the model."""

    path: str
    lora_path: str | None = None
    max_length: int = 8192
    source_length: int | None = None
    stretch: bool = False
    device: str = "auto"
    dtype: str = "auto"


def fingerprint(path: str, config: str = "config.json", *, weighed: bool = True) -> str:
    """Identify a hub model by its commit, and a folder by its configuration and samples of its weights.

    A folder that is not `weighed` need not hold any. Raises `InputError` if there is no such model.
    """
    folder = Path(on_disk(path))
    if not folder.is_dir():
        return f"{path}@{_hub_commit(path, config)}"
    weights = sorted(file for file in folder.iterdir() if file.suffix in _WEIGHTS and "model" in file.name)
    if not (folder / config).is_file():
        raise InputError(f"{path}: the folder has no {config}")
    if weighed and not weights:
        raise InputError(f"{path}: the folder has no weights (.safetensors or .bin)")
    return sampled(weights if weighed else (), (folder / config).read_bytes())


def sampled(weights: Iterable[Path], start: bytes = b"") -> str:
    """A digest of `start` and of samples from all over each file."""
    digest = hashlib.sha256(start)
    for file in weights:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for index in range(_SAMPLES):
                stream.seek(size * index // _SAMPLES)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def _hub_commit(name: str, config: str) -> str:
    import huggingface_hub

    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise InputError(f"{name}: no such model folder")
    try:
        return Path(huggingface_hub.hf_hub_download(name, config)).parent.name[:16]
    except Exception as error:
        cause = one_line(error)[:200]
        raise InputError(f"{name}: not a folder, and the Hugging Face hub did not give it ({cause})") from None


class Card(BaseModel):
    """`rope` holds the fields of the model's configuration that training changed, which an adapter cannot carry."""

    toolgrove_model: Literal[1] = 1
    format: str
    context: int
    rope: dict[str, JsonValue] = {}
    today: datetime.date | None = None


def write_card(folder: str, card: Card, pack: Pack) -> None:
    wording = yaml.safe_dump(pack.model_dump(mode="json"), allow_unicode=True, sort_keys=False)
    Path(folder, PACK).write_text(wording, encoding="utf-8")
    Path(folder, CARD).write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_card(folder: str | None) -> Card | None:
    if not folder or not os.path.isfile(file := Path(on_disk(folder), CARD)):
        return None
    return validated(Card, read_object(file), file)


def base_model(folder: str) -> str | None:
    """The model that the folder's PEFT adapter was trained on, or None if the folder is not an adapter's."""
    file = Path(on_disk(folder), ADAPTER)
    if not os.path.isfile(file) or os.path.isfile(file.with_name("config.json")):
        return None
    base = read_object(file).get("base_model_name_or_path")
    if not (base and isinstance(base, str)) or (os.path.isabs(base) and not os.path.isdir(base)):
        raise InputError(
            f"{file}: its base model ({base}) is not there; correct base_model_name_or_path, "
            "or give the base as --model and this folder as --lora_path"
        )
    return base


def with_export(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, and for those that are not given, what the model's folder says."""
    settings = dict(values)
    model, adapter = (os.fspath(settings.get(name) or "") for name in ("model_path", "lora_path"))
    if model and not adapter and (base := base_model(model)):
        settings |= {"model_path": base, "lora_path": model}
    for folder in (adapter, model):
        if card := read_card(folder):
            if settings.get("format") == "auto":
                del settings["format"]
            if ":" in card.format and "format" not in settings:
                raise InputError(f"{folder}: its format is code of your own, which is never run unasked; give --format")
            carried = {
                "format": card.format,
                "prompt_pack": os.path.join(on_disk(folder), PACK),
                "max_sequence_length": card.context,
                "today": card.today,
            }
            return carried | settings
    return settings
