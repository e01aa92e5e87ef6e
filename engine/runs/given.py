"""The settings that a user gave, in a YAML file and as flags or keywords."""

import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from engine.core.errors import InputError
from engine.core.files import read_yaml

Config = str | os.PathLike[str] | None


def layers(
    known: Collection[str],
    given: Mapping[str, Any],
    config: Config,
    *,
    aliases: Mapping[str, str] | None = None,
    what: str = "a setting",
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The file's values and then the `given` ones, each after its place, which for the latter is empty.

    A dash in a name stands for an underscore. None and empty text mean not set. A name that is not `known` is refused.
    """
    sources = [(os.fspath(config), read_yaml(os.fspath(config)))] if config else []
    for place, found in (*sources, ("", given)):
        values = {}
        for key, value in found.items():
            name = key.replace("-", "_")
            name = (aliases or {}).get(name, name)
            if name not in known:
                hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
                raise InputError(f"{place and f'{place}: '}{key} is not {what}{hint}")
            if value not in (None, ""):
                values[name] = value
        yield place, values
