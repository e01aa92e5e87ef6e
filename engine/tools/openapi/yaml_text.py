"""YAML as OpenAPI has it: version 1.2, where `no`, `on`, `12:30` and `2024-01-31` are text, and so is every key."""

import re
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from engine.tools.references import MAX_NESTING

_TAG = "tag:yaml.org,2002:"
_STRING = (["string"], ["string", "null"], ["null", "string"])


class _Loader(yaml.CSafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Names stay as they are written, such as `true` and `1.10`, and so do the values of a string."""
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ConstructorError(problem="a key is not text", problem_mark=key.start_mark)
            if key.value in seen and key.tag != _TAG + "merge":
                raise ConstructorError(
                    problem=f"the key {key.value[:100]!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        super().flatten_mapping(node)
        entries = {key.value: value for key, value in node.value}
        names = ["propertyName", "operationId", *["name"] * ("in" in entries)]
        if isinstance(entries.get("required"), yaml.SequenceNode):
            names.append("required")
        kind = entries.get("type")
        kinds = [each.value for each in (kind.value if isinstance(kind, yaml.SequenceNode) else [kind] if kind else [])]
        values = ("enum", "const", "default", "example") if kinds in _STRING else ()
        for key in entries.keys() & {*names, *values}:
            entries[key] = _as_written(entries[key], nulls=key in names)
        is_server = isinstance(entries.get("url"), yaml.ScalarNode)
        if is_server and isinstance(variables := entries.get("variables"), yaml.MappingNode):
            for variable in (each for _, each in variables.value if isinstance(each, yaml.MappingNode)):
                variable.value = [(key, _as_written(value, nulls=False)) for key, value in variable.value]
        node.value = [(yaml.ScalarNode(_TAG + "str", key), value) for key, value in entries.items()]


def _as_written(node: yaml.Node, *, nulls: bool) -> yaml.Node:
    """A scalar, or those of a list, as text. The nodes are new, since an alias may use the old ones elsewhere."""

    def text(each: yaml.Node) -> yaml.Node:
        stays = not isinstance(each, yaml.ScalarNode) or (each.tag == _TAG + "null" and not (nulls and each.value))
        return each if stays else yaml.ScalarNode(_TAG + "str", each.value)

    return (
        yaml.SequenceNode(node.tag, list(map(text, node.value))) if isinstance(node, yaml.SequenceNode) else text(node)
    )


_Loader.yaml_implicit_resolvers = {}
for _name, _pattern, _starts in (
    ("null", r"~|null|Null|NULL|", ["~", "n", "N", ""]),
    ("bool", r"true|True|TRUE|false|False|FALSE", "tTfF"),
    ("int", r"[-+]?(0|[1-9][0-9]*)", "-+0123456789"),
    ("float", r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)", "-+.0123456789"),
    ("merge", r"<<", "<"),
):
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), list(_starts))


def load_yaml(text: str) -> Any:
    """Nesting is measured first, since the C loader may have no limit on its recursion."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_NESTING:
            raise RecursionError
    return yaml.load(text, _Loader)
