"""A model's settings with every choice made, as plain data from which any process can build the model."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from engine.core.errors import InputError, without_keys
from engine.core.plugins import Reference, code_name, require_plugin
from engine.formats.base import Format, FormatOptions
from engine.formats.hermes import Hermes
from engine.formats.native import Native, NoTools
from engine.formats.pack import Pack, load_pack
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam
from engine.models.checkpoint import ADAPTER, Checkpoint, fingerprint, placed
from engine.models.servers.choice import runtime_identity, with_runtime
from engine.models.settings import NO_KEY, Credential, ModelSettings, read_pool

if TYPE_CHECKING:
    from engine.models.tokenizer import Tokenizer

HUGGING_FACE, CHAT, COMPLETIONS, CUSTOM = "toolllama", "chatgpt_function", "davinci", "custom"
DEFAULT_CHAT_MODEL = "gpt-4-turbo-2024-04-09"
DEFAULT_CONTEXT, _ANY_CONTEXT = 8192, 1 << 21
#: OpenAI's limit on `tools`.
MAX_CHAT_TOOLS = 128
_RELEASED = re.compile(r"toolllama", re.IGNORECASE)
FORMATS: dict[str, type[Format]] = {"toolllama": ToolLlama, "hermes": Hermes, "xlam": Xlam, "native": Native}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelPlan:
    """`backbone` is one of the four names above. `format` is None for a model that renders its own prompts.

    `format_code` is that of a format of the user's. `identity` changes whenever the weights, the runtime or the
    model's code do. A `live` model is being trained, and takes the weights that a request names. Its `gpu_share` is
    below 1 where it has its GPU in common with the trainer, and `lora_rank` is the highest rank in its adapters.
    """

    settings: ModelSettings
    pack: Pack
    backbone: str = CUSTOM
    identity: str = ""
    format: str | None = None
    format_code: Reference | None = None
    checkpoint: Checkpoint | None = None
    remote_model: str = ""
    credentials: tuple[Credential, ...] = ()
    factory: Reference | Callable[[], Any] | None = None
    live: bool = False
    gpu_share: float = 1
    lora_rank: int = 16

    @property
    def remote(self) -> bool:
        return self.backbone in (CHAT, COMPLETIONS)

    @property
    def trained_on_tools(self) -> bool:
        """Whether the model has a way of its own to end a turn."""
        kind = self.format_code.load() if self.format_code else FORMATS.get(self.format or "")
        return self.backbone == CHAT or getattr(kind, "protocol", None) == "own"

    @property
    def endpoint(self) -> str | None:
        """Who answers for a remote model. A URL's path may hold a key, so it is known by a digest."""
        urls = sorted({without_keys(credential.api_base or "").rstrip("/") for credential in self.credentials})
        servers = ", ".join(dict.fromkeys(urlsplit(url).netloc for url in urls))
        return f"{servers} ({hashlib.sha256(ascii(urls).encode()).hexdigest()[:8]})" if urls else None

    @property
    def max_tokens(self) -> int:
        return self.settings.max_new_tokens or (1024 if self.backbone == CHAT else 512)

    def secrets(self) -> list[str]:
        return [*self.settings.secrets(), *(secret for each in self.credentials for secret in each.secrets())]

    def tokenizer(self) -> "Tokenizer | None":
        """That of `model_path`, if there is one. Loading it imports transformers."""
        if not (path := self.checkpoint.path if self.checkpoint else self.settings.model_path):
            return None
        from engine.models.tokenizer import Tokenizer

        return Tokenizer(path)

    def build_format(self, tokenizer: "Tokenizer | None") -> Format:
        settings = self.settings
        options = FormatOptions(
            template=None if tokenizer and not tokenizer.has_template and self.format == "xlam" else tokenizer,
            max_calls=settings.max_parallel_calls,
            today=settings.today.isoformat() if settings.today else None,
            compat=bool(settings.compat),
        )
        if self.format_code:
            return self.format_code.make("render", self.pack, options)
        return FORMATS[self.format or "toolllama"](self.pack, options)


def plan_model(settings: ModelSettings, pack: Pack | None = None, own_pack: Pack | None = None) -> ModelPlan:
    """Check that the model exists, and choose its format and its protocol. Raises `InputError`.

    `pack` stands in for that of the settings, and `own_pack` for both if the model works in its own protocol.
    """
    settings = with_runtime(settings.part(ModelSettings), local=settings.backbone_model == HUGGING_FACE)
    plan = ModelPlan(settings=settings, pack=pack or load_pack(settings.prompt_pack), **_backbone(settings))
    if checkpoint := plan.checkpoint:
        adapter = f" + {fingerprint(checkpoint.lora_path, ADAPTER)}" if checkpoint.lora_path else ""
        identity = fingerprint(checkpoint.path, weighed=not settings.gguf) + adapter + runtime_identity(settings)
    else:
        identity = code_name(plan.factory) if plan.factory else plan.remote_model
    return _settled(replace(plan, identity=identity), own_pack)


def plan_prompts(settings: ModelSettings, pack: Pack, own_pack: Pack | None = None) -> ModelPlan:
    """A plan that can write prompts and read replies, and runs no model."""
    return _settled(ModelPlan(settings=settings, pack=pack, format=settings.format), own_pack)


def _settled(plan: ModelPlan, own_pack: Pack | None) -> ModelPlan:
    if plan.format not in (None, "auto", *FORMATS):
        code = require_plugin("formats", str(plan.format), FORMATS)
        plan = replace(plan, format=os.path.basename(str(plan.format)), format_code=code)
    elif plan.format in ("auto", "native"):
        plan = replace(plan, format=_native_or_not(plan))
    settings = plan.settings
    protocol = plan.pack.protocol if settings.protocol == "auto" else settings.protocol
    suited = plan.trained_on_tools and not settings.compat and settings.text_is_answer is not False
    own = protocol == "own" or (protocol == "auto" and suited)
    return replace(plan, pack=((own and own_pack) or plan.pack).settled(own=own))


def _native_or_not(plan: ModelPlan) -> str:
    """Raises `InputError` for a template that takes tools and cannot serve: ToolLLaMA's prompt is no way out."""
    if not (tokenizer := plan.tokenizer()):
        return "toolllama" if plan.format == "auto" else "native"
    try:
        replace(plan, format="native").build_format(tokenizer)
    except InputError as error:
        if plan.format == "auto" and isinstance(error, NoTools):
            return "toolllama"
        raise InputError(f"{plan.settings.model_path}: {error}") from None
    return "native"


def _backbone(settings: ModelSettings) -> dict[str, Any]:
    """The fields of a plan that say which model it is, and how to reach it."""
    backbone = settings.backbone_model
    if not isinstance(backbone, str):
        return {"factory": backbone}
    if backbone not in (HUGGING_FACE, CHAT, COMPLETIONS):
        if ":" not in backbone:
            raise InputError(
                f"--backbone_model {backbone}: expected {HUGGING_FACE}, {CHAT}, {COMPLETIONS} or file.py:name; "
                "a Hugging Face model goes in --model"
            )
        return {"factory": Reference.parse(backbone)}
    if backbone == CHAT:
        name = settings.chatgpt_model or DEFAULT_CHAT_MODEL
        return {"backbone": CHAT, "remote_model": name, "credentials": _credentials(settings)}

    names = (settings.model_path, settings.lora_path, settings.chatgpt_model if backbone == COMPLETIONS else None)
    released = any(_RELEASED.search("/".join(name.rstrip("/").split("/")[-2:])) for name in names if name)
    if released and not settings.prompt_pack and settings.format in ("auto", "toolllama"):
        raise InputError(
            "ToolLLaMA weights need the wording they were trained on: run `toolgrove format import "
            "toolllama_G123_dfs_train.json --output pack.yaml` on your ToolBench data, then pass "
            "`--prompt_pack pack.yaml` (`--prompt_pack default` uses ours instead)"
        )
    format = "toolllama" if settings.format == "auto" and (released or backbone == COMPLETIONS) else settings.format
    if backbone == HUGGING_FACE:
        return {"backbone": HUGGING_FACE, "format": format, "checkpoint": _checkpoint(settings, released)}
    if not (served := settings.chatgpt_model or settings.model_path):
        raise InputError("--backbone_model davinci needs --remote_model, the model's name at the endpoint")
    if format in ("xlam", "native") and not settings.model_path:
        raise InputError(f"--format {format} needs --model, for the model's chat template")
    return {"backbone": COMPLETIONS, "format": format, "remote_model": served, "credentials": _credentials(settings)}


def _checkpoint(settings: ModelSettings, released: bool) -> Checkpoint:
    if not settings.model_path:
        raise InputError("--model is needed: a Hugging Face model's hub name or folder")
    if settings.lora and not settings.lora_path:
        raise InputError("--lora needs --lora_path")
    # Where RoPE is stretched unasked, the default context is what it is stretched to.
    whole = settings.full_context and not (released or settings.max_source_sequence_length)
    return Checkpoint(
        path=placed(settings.model_path),
        lora_path=settings.lora_path and placed(settings.lora_path),
        max_length=settings.max_sequence_length or (_ANY_CONTEXT if whole else DEFAULT_CONTEXT),
        source_length=settings.max_source_sequence_length,
        stretch=released or bool(settings.max_sequence_length or settings.max_source_sequence_length),
        device=settings.device,
        dtype=settings.dtype,
    )


def _credentials(settings: ModelSettings) -> tuple[Credential, ...]:
    pool = read_pool(settings.api_pool_file) if settings.api_pool_file else []
    # The single key belongs to --base_url; without one it is not sent to a pool's endpoints.
    if not pool or (settings.openai_key and settings.base_url):
        pool.append(Credential(api_key=settings.openai_key or SecretStr(NO_KEY)))
    for credential in pool:
        source = f"{settings.api_pool_file}: api_base" if credential.api_base else "--base_url"
        credential.api_base = check_url(credential.api_base or settings.base_url, source)
    return tuple(pool)


def check_url(url: str | None, source: str) -> str:
    """The URL is never quoted: it may hold a password."""
    if not url:
        raise InputError(f"{source} is needed: no host is built in")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable():
        raise InputError(f"{source} must be an http:// or https:// URL")
    return url


def model_name(plan: ModelPlan) -> str:
    path = (plan.checkpoint.lora_path or plan.checkpoint.path) if plan.checkpoint else ""
    return plan.remote_model or (os.path.basename(path) if os.path.isabs(path) else path) or "model"
