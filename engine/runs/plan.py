"""A run's settings with every reference resolved: what a worker needs to build its objects."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from engine.core.errors import InputError
from engine.core.mirror import placed
from engine.core.secrets import without_keys
from engine.formats.pack import Pack, load_pack
from engine.models.checkpoint import Checkpoint
from engine.models.remote.keys import NO_KEY, Credential, read_pool
from engine.runs.settings import Settings
from engine.tasks.prompt import suite_pack
from engine.tasks.registry import find_suite, load_suite
from engine.tasks.suite import Suite
from engine.tools.listing import Listing
from engine.tools.loading import Reference
from engine.tools.overrides import Overrides
from engine.tools.python import portable

LOCAL, CHAT, COMPLETIONS, CUSTOM = "toolllama", "chatgpt_function", "davinci", "custom"
DEFAULT_CHAT_MODEL = "gpt-4-turbo-2024-04-09"
DEFAULT_CONTEXT = 8192
#: OpenAI's limit on `tools`.
MAX_CHAT_TOOLS = 128
_RELEASED = re.compile(r"toolllama", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """`backbone` is one of the four names above. `format` is None for a model that renders its own prompts.

    `simulator` plans the model that plays tools, if that is not the run's own. `samples` show it their replies' shapes.
    """

    settings: Settings
    pack: Pack
    backbone: str
    format: str | None = None
    checkpoint: Checkpoint | None = None
    remote_model: str = ""
    credentials: tuple[Credential, ...] = ()
    factory: Reference | Callable[[], Any] | None = None
    tools: tuple[Any, ...] = ()
    listings: dict[str, Listing] = field(default_factory=dict)
    suite: Reference | Suite | None = None
    simulator: "Plan | None" = None
    samples: dict[tuple[str, ...], Any] = field(default_factory=dict)

    @property
    def compat(self) -> bool:
        return self.settings.compat == "toolbench"

    @property
    def direct(self) -> bool:
        """Whether APIs are called through their `api.py` and not through a service."""
        return self.settings.use_rapidapi_key or self.settings.api_customization

    @property
    def offline(self) -> bool:
        """Whether no call leaves this process."""
        return bool(self.settings.replay or self.settings.simulate)

    @property
    def remote(self) -> bool:
        return self.backbone in (CHAT, COMPLETIONS)

    @property
    def overrides(self) -> Overrides:
        return Overrides(self.settings.effects)

    @property
    def endpoint(self) -> str | None:
        """Who answers for a remote model. A URL's path may hold a key, so it is known by a digest."""
        urls = sorted({without_keys(credential.api_base or "").rstrip("/") for credential in self.credentials})
        servers = ", ".join(dict.fromkeys(urlsplit(url).netloc for url in urls))
        return f"{servers} ({hashlib.sha256(ascii(urls).encode()).hexdigest()[:8]})" if urls else None

    def secrets(self) -> list[str]:
        return [
            *self.settings.secrets(),
            *(secret for credential in self.credentials for secret in credential.secrets()),
            *(secret for listing in self.listings.values() for secret in listing.secrets),
            *(self.simulator.secrets() if self.simulator else ()),
        ]


def plan_tools(settings: Settings) -> Plan:
    """The part of a plan that says what a model is shown. It names no model yet."""
    if settings.open_domain:
        settings = _sort_corpus(settings)
    changed: dict[str, Any] = {
        name: os.path.abspath(os.path.expanduser(value))
        for name in ("tool_root_dir", "response_schema_dir", "record", "replay")
        if (value := getattr(settings, name)) and "://" not in value
    }
    pack = load_pack(settings.prompt_pack)
    suite = find_suite(settings.task) if isinstance(settings.task, str) else settings.task
    if suite:
        loaded = load_suite(suite)
        changed |= {name: value for name, value in loaded.settings.items() if name not in settings.model_fields_set}
        pack = pack if settings.prompt_pack else suite_pack(loaded, pack)
    tools = [Reference.parse(tool) if isinstance(tool, str) else tool for tool in settings.tools]
    return Plan(
        settings=settings.model_copy(update=changed),
        pack=pack,
        backbone=CUSTOM,
        tools=tuple(portable(tools, Overrides(settings.effects))),
        suite=suite,
    )


def _sort_corpus(settings: Settings) -> Settings:
    """Move the Python, OpenAPI and MCP sources of `corpus` to their own settings, and leave it the files."""
    from engine.retrieval.corpus import kind_of

    sources = {"corpus": [], "tools": [*settings.tools], "openapi": [*settings.openapi], "mcp": [*settings.mcp]}
    for source in filter(None, (settings.corpus_tsv_path, *settings.corpus)):
        if source not in (own := sources[kind_of(source)]):
            own.append(source)
    return settings.model_copy(update={**sources, "corpus_tsv_path": None, "retrieve": True})


def model_fields(settings: Settings) -> dict[str, Any]:
    """The rest of a plan: which model, and how to reach it."""
    backbone = settings.backbone_model
    if not isinstance(backbone, str):
        return {"factory": backbone}
    if backbone not in (LOCAL, CHAT, COMPLETIONS):
        if ":" not in backbone:
            raise InputError(
                f"--backbone_model {backbone}: expected {LOCAL}, {CHAT}, {COMPLETIONS} or file.py:name; "
                "a Hugging Face model goes in --model_path"
            )
        return {"factory": Reference.parse(backbone)}
    if backbone == CHAT:
        name = settings.chatgpt_model or DEFAULT_CHAT_MODEL
        return {"backbone": CHAT, "remote_model": name, "credentials": _credentials(settings)}

    names = (
        settings.model_path,
        settings.lora_path,
        settings.chatgpt_model if backbone == COMPLETIONS else None,
    )
    released = any(_RELEASED.search("/".join(name.rstrip("/").split("/")[-2:])) for name in names if name)
    if released and not settings.prompt_pack and settings.format in ("auto", "toolllama"):
        raise InputError(
            "ToolLLaMA weights need the wording they were trained on: run `toolgrove format import "
            "toolllama_G123_dfs_train.json --output pack.yaml` on your ToolBench data, then pass "
            "`--prompt_pack pack.yaml` (`--prompt_pack default` uses ours instead)"
        )
    format = "toolllama" if settings.format == "auto" and (released or backbone == COMPLETIONS) else settings.format
    if backbone == LOCAL:
        return {"backbone": LOCAL, "format": format, "checkpoint": _checkpoint(settings, released)}
    if not (served := settings.chatgpt_model or settings.model_path):
        raise InputError("--backbone_model davinci needs --chatgpt_model, the model's name at the endpoint")
    if format in ("xlam", "native") and not settings.model_path:
        raise InputError(f"--format {format} needs --model_path, for the model's chat template")
    return {
        "backbone": COMPLETIONS,
        "format": format,
        "remote_model": served,
        "credentials": _credentials(settings),
    }


def _checkpoint(settings: Settings, released: bool) -> Checkpoint:
    if not settings.model_path:
        raise InputError("--model_path is needed: a Hugging Face model's hub name or folder")
    if settings.lora and not settings.lora_path:
        raise InputError("--lora needs --lora_path")

    return Checkpoint(
        path=placed(settings.model_path),
        lora_path=settings.lora_path and placed(settings.lora_path),
        max_length=settings.max_sequence_length or DEFAULT_CONTEXT,
        source_length=settings.max_source_sequence_length,
        stretch=released or bool(settings.max_sequence_length or settings.max_source_sequence_length),
        device=settings.device,
        dtype=settings.dtype,
    )


def _credentials(settings: Settings) -> tuple[Credential, ...]:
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
