"""Which models stand side by side: those of a YAML file, or the one that the flags name, in each format."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_yaml
from engine.runs.given import layers
from engine.runs.key_owners import overlaid, server_of
from engine.runs.plan import CHAT, COMPLETIONS, LOCAL
from engine.runs.settings import Settings, load_settings


def contenders(
    given: Mapping[str, Any], config: str | None, models_file: str | None, formats: Sequence[str] = ()
) -> dict[str, Settings]:
    """An entry of the file wins over the settings that are `given`. Decoding is greedy unless they say otherwise.

    A chat endpoint renders its own prompts, so it runs once, whatever the `formats`.
    """
    shared = load_settings(given, config)
    base: dict[str, Any] = {"temperature": 0}
    for _, layer in layers(Settings.model_fields, given, config):
        base = overlaid(base, layer)
    models = _read(models_file, base) if models_file else {model_name(shared): load_settings(base)}
    found: dict[str, Settings] = {}
    for name, settings in models.items():
        if formats and settings.backbone_model in (LOCAL, COMPLETIONS):
            found |= {f"{name} ({format})": settings.model_copy(update={"format": format}) for format in formats}
        else:
            found[name] = settings
    return found


def model_name(settings: Settings) -> str:
    backbone = settings.backbone_model
    if backbone not in (LOCAL, CHAT, COMPLETIONS):
        return str(getattr(backbone, "__name__", backbone))
    served = settings.chatgpt_model if backbone != LOCAL else None
    return served or settings.model_path or "the model"


def _read(path: str, base: dict[str, Any]) -> dict[str, Settings]:
    models = {}
    entries = read_yaml(path)
    urls = (entry.get("base_url") or entry.get("base-url") for entry in entries.values() if isinstance(entry, dict))
    # A key that came without an endpoint is the one endpoint's, and of several nobody's.
    nobody = {"base_url": "none"} if len(set(map(server_of, filter(None, urls)))) > 1 else None
    for name, entry in entries.items():
        try:
            if not isinstance(entry, dict):
                raise InputError("expected a model's settings under this name")
            own = {str(key).replace("-", "_"): value for key, value in entry.items()}
            models[name] = load_settings(overlaid(base, own, nobody))
        except InputError as error:
            raise InputError(f"{path}: {name}: {error}") from None
    if not models:
        raise InputError(f"{path}: it names no model")
    return models
