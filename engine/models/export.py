"""What a trained model's folder says about how to serve it: its format, prompt pack, context and RoPE."""

import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, JsonValue, ValidationError

from engine.core.errors import InputError, one_line
from engine.core.files import read_object
from engine.core.mirror import on_disk
from engine.formats.pack import Pack

CARD, PACK, ADAPTER = "toolgrove.json", "prompt_pack.yaml", "adapter_config.json"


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
    try:
        return Card.model_validate(read_object(file))
    except ValidationError as error:
        raise InputError(f"{file}: {one_line(error)}") from None


def base_model(folder: str) -> str | None:
    """The model that the folder's PEFT adapter was trained on, or None if the folder is not an adapter's."""
    file = Path(on_disk(folder), ADAPTER)
    if not os.path.isfile(file) or os.path.isfile(file.with_name("config.json")):
        return None
    base = read_object(file).get("base_model_name_or_path")
    if not (base and isinstance(base, str)) or (os.path.isabs(base) and not os.path.isdir(base)):
        raise InputError(
            f"{file}: its base model ({base}) is not there; correct base_model_name_or_path, "
            "or give the base as --model_path and this folder as --lora_path"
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
            carried = {
                "format": card.format,
                "prompt_pack": os.path.join(on_disk(folder), PACK),
                "max_sequence_length": card.context,
                "today": card.today,
            }
            return carried | settings
    return settings
