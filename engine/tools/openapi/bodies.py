"""Choose the media type of a request's body, and turn its schema into arguments."""

from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from engine.tools.openapi.parts import Arguments, Encoding, Media, Parameter, RequestBody, offered
from engine.tools.openapi.routes import BYTES, FORM, JSON, MULTIPART, TEXT, Body, Slot, essence, is_json
from engine.tools.openapi.styles import text_of
from engine.tools.references import Schema, is_reference
from engine.tools.schema_keywords import kinds_of
from engine.tools.schema_parts import Composer

_LINES = ("ndjson", "jsonl", "jsonlines")
#: A request cannot name a range as its type.
_IN_RANGE = {"text": TEXT, "multipart": MULTIPART, "image": "image/png", "audio": "audio/mpeg", "video": "video/mp4"}
_MEMBERS = {"properties", "additionalProperties", "items", "prefixItems"}


class Bodies:
    def __init__(self, composer: Composer, version: str) -> None:
        self._composer = composer
        self._follow = composer.references.follow
        self._version = version

    def add(self, body: RequestBody, arguments: Arguments) -> Body | None:
        """The fields of a plain object become arguments. Any other body is one argument."""
        content = {kind: Media.model_validate(self._follow(each)) for kind, each in self._follow(body.content).items()}
        if not content and body.definition is not None:
            content[JSON] = Media(schema=body.definition)
        if not content:
            return None
        declared = min(content, key=lambda kind: self._rank(kind, content[kind]))
        media = content[declared]
        media_type = self._concrete(declared, media.definition)
        style, schema = self._style(media_type, media.definition), media.definition
        fields: list[Slot] = []
        if style == "text":
            schema = self.as_text(schema, media_type)
        elif style == "multipart" and not self._is_object(schema):
            # The spec gives no name for the one part.
            schema = {"properties": {"file": self.as_text(schema, BYTES) | {"format": "binary"}}, "required": ["file"]}
        if style in ("form", "multipart"):
            schema, fields = self._form(schema, media, style == "multipart")

        merged = self._composer.merged(schema)
        properties = {name: item for name, item in merged.get("properties", {}).items() if item is not False}
        required = merged.get("required", [])
        plain = not merged.keys() & {"allOf", "anyOf"} and merged.get("additionalProperties", False) is False
        if properties and plain and self._is_object(schema) and (body.required or not required):
            for name in dict.fromkeys([*properties, *required]):
                arguments.add(Slot("field", name), properties.get(name, {}), required=name in required)
        else:
            arguments.add(Slot("body", "body"), offered(schema, description=body.description), required=body.required)
        if style == "multipart":
            fields = [self._with_headers(slot, media.encoding.get(slot.name), arguments) for slot in fields]
        return Body(media_type, style, body.required, tuple(fields))

    def as_text(self, schema: Any, media_type: str) -> Schema:
        """The schema of a value that is sent as it is. Where that is XML or the like, the model writes the text."""
        merged = self._composer.merged(schema)
        if not self._is_structured(schema):
            return {"allOf": [schema]} | (
                {} if merged.keys() & {"type", "anyOf", "enum", "const"} else {"type": "string"}
            )
        name = unquote(schema["$ref"].rpartition("/")[2]) if is_reference(schema) else None
        root = {"xml": {"name": name}} if name and "xml" in essence(media_type) and "xml" not in merged else {}
        return {"type": "string", "contentMediaType": media_type, "contentSchema": {"allOf": [schema]} | root}

    def _rank(self, declared: str, media: Media) -> tuple[bool, bool, int]:
        """JSON comes first, and then forms. One that says what it holds comes before one that does not."""
        kind, schema = essence(declared), media.definition
        as_json = self._style(self._concrete(kind, schema), schema) == "json"
        uploads = kind == MULTIPART and any(map(self._is_file, self._fields(schema).values()))
        order = (as_json and is_json(kind) and "*" not in kind, uploads, kind == FORM, kind == MULTIPART)
        if any(order):
            return False, not schema, order.index(True)
        return True, not as_json, "*" in kind or is_json(kind)

    def _concrete(self, declared: str, schema: Any) -> str:
        """The type itself, with its parameters, or one that is within a range."""
        if "*" not in (kind := essence(declared)):
            return declared.strip()
        major, merged = kind.partition("/")[0], self._composer.merged(schema)
        if "*" not in (own := merged.get("contentMediaType", "*")) and major in ("*", own.partition("/")[0]):
            chosen = own
        elif major in _IN_RANGE:
            chosen = _IN_RANGE[major]
        elif is_json(kind):
            chosen = JSON
        elif self._is_binary(schema) or not self._composer.shape(schema).rules:
            chosen = BYTES
        else:
            chosen = TEXT if major == "*" and set(kinds_of(merged)) - {"null"} == {"string"} else JSON
        return chosen + "".join(declared.partition(";")[1:])

    def _style(self, media_type: str, schema: Any) -> str:
        kind = essence(media_type)
        if kind.startswith("multipart/"):
            return "multipart"
        if kind == FORM:
            return "form" if self._is_object(schema) else "text"
        if is_json(kind):
            return "text" if self._composer.merged(schema).get("format") == "binary" else "json"
        if not self._is_structured(schema):
            return "text"
        # JSON is also YAML.
        return "lines" if kind.endswith(_LINES) else "json" if kind.endswith("yaml") else "text"

    def _form(self, schema: Any, media: Media, multipart: bool) -> tuple[Schema, list[Slot]]:
        """The form's schema as it is offered, and the style of each field."""
        merged, forms = self._composer.merged(schema), self._fields(schema)
        properties, slots = dict(merged.get("properties", {})), []
        for name in forms | media.encoding:
            rule, form = media.encoding.get(name, Encoding()), forms.get(name, {"type": "string"})
            # Before 3.1, a style means nothing in a multipart body.
            styled = (rule.style, rule.explode, rule.reserved) != (None, None, None)
            if styled and not (multipart and (self._version.startswith("3.0") or self._is_file(form))):
                slots.append(rule.slot("field", name))
                continue
            item = self._item(form)
            slots.append(slot := self._by_content(name, item, rule.content_type, multipart and self._is_file(form)))
            media_type = dict(slot.headers).get("Content-Type", TEXT)
            if (
                slot.style != "json"
                and essence(media_type) != TEXT
                and name in properties
                and self._is_structured(item)
            ):
                text = self.as_text(item, media_type)
                properties[name] = text if item is form else self._composer.merged(form) | {"items": text}
        return merged | {"type": "object", "properties": properties}, slots

    def _by_content(self, name: str, schema: Any, listed: str, is_file: bool) -> Slot:
        """`listed` holds the media types that the field's Encoding object allows."""
        found = self._composer.alternatives(schema)
        kinds = [kind.strip() for kind in listed.split(",") if kind.strip()]
        if json := [kind for kind in kinds if is_json(kind) and not is_file]:
            return Slot("field", name, "json", headers=(("Content-Type", self._concrete(json[0], schema)),))
        coding = next((each["contentEncoding"] for each in found if "contentEncoding" in each), None)
        headers = {"Content-Transfer-Encoding": coding} if coding else {}
        kinds += [each["contentMediaType"] for each in found if "contentMediaType" in each]
        if kinds := kinds or [BYTES] * bool(is_file or headers):
            headers["Content-Type"] = self._concrete(min(kinds, key=lambda kind: "*" in kind), schema)
        kind = essence(headers.get("Content-Type", TEXT))
        is_file |= not (kind.startswith("text/") or is_json(kind) or self._is_structured(schema))
        return Slot("field", name, "file" if is_file else "content", headers=tuple(headers.items()))

    def _with_headers(self, slot: Slot, rule: Encoding | None, arguments: Arguments) -> Slot:
        """A part's header that can have only one value is filled in. Any other is an argument."""
        headers = dict(slot.headers)
        for name, entry in rule.headers.items() if rule else ():
            if name.lower() in ("content-type", "content-disposition"):
                continue
            header = Parameter.model_validate(self._follow(entry) | {"name": name, "in": "header"})
            merged = self._composer.merged(header.definition)
            if len(values := [merged["const"]] if "const" in merged else merged.get("enum", [])) == 1:
                headers[name] = text_of(values[0])
            else:
                place = replace(header.slot("header", name), place="part", owner=slot.name)
                arguments.add(
                    place, offered(header.definition, description=header.description), required=header.required
                )
        return replace(slot, headers=tuple(headers.items()))

    def _fields(self, schema: Any) -> dict[str, Any]:
        """The properties of an object, with those of its branches."""
        found: dict[str, list[Any]] = {}
        for each in self._composer.alternatives(schema):
            for name, form in each.get("properties", {}).items():
                if form is not False:
                    found.setdefault(name, []).append(form)
        return {name: {"anyOf": forms} if forms[1:] else forms[0] for name, forms in found.items()}

    def _item(self, schema: Any) -> Any:
        """What one part holds: the value, or an item of it."""
        arrays = [each for each in self._composer.alternatives(schema) if "items" in each]
        return arrays[0]["items"] if arrays else schema

    def _is_file(self, schema: Any) -> bool:
        """From 3.1 on, a schema that says nothing stands for raw bytes."""
        item = self._item(schema)
        untyped = not (self._version.startswith(("2", "3.0")) or self._composer.shape(item).rules)
        return untyped or self._is_binary(schema) or self._is_binary(item)

    def _is_binary(self, schema: Any) -> bool:
        found = self._composer.alternatives(schema)
        return any(each.get("format") == "binary" or not is_json(each.get("contentMediaType", JSON)) for each in found)

    def _is_structured(self, schema: Any) -> bool:
        found = self._composer.alternatives(schema)
        holds = any(each.keys() & _MEMBERS or {"object", "array"} & set(kinds_of(each)) for each in found)
        return holds and not self._is_binary(schema)

    def _is_object(self, schema: Any) -> bool:
        merged = self._composer.merged(schema)
        return set(kinds_of(merged)) - {"null"} <= {"object"} and merged.get("format") != "binary"
