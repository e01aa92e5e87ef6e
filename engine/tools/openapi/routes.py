"""Where each argument of an operation goes, and in what form. This is plain data, which the workers get."""

import re
from dataclasses import dataclass

FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
JSON, BYTES, TEXT = "application/json", "application/octet-stream", "text/plain"
SLOT = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True, slots=True)
class Slot:
    """`place` is path, query, header, cookie, a `field` of the body, a header of the `part` of one, or all the `body`.

    Beside OpenAPI's styles there is Swagger's `tabDelimited`. Four more go by a media type: `json`, `text` and, for a
    form's field, `file` and `content`, which is JSON for an object and text otherwise.
    """

    place: str
    name: str
    style: str = "form"
    explode: bool = True
    reserved: bool = False
    #: Swagger's delimiters for the arrays inside an array, outermost first.
    inner: tuple[str, ...] = ()
    #: What is fixed about a field's part in a multipart body.
    headers: tuple[tuple[str, str], ...] = ()
    #: The field whose part this is a header of.
    owner: str = ""


@dataclass(frozen=True, slots=True)
class Body:
    """`style` is `json`, `lines` of JSON, `text`, `form` or `multipart`. `fields` has the styles of a form."""

    media_type: str
    style: str
    required: bool = False
    fields: tuple[Slot, ...] = ()


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    server: str
    path: str
    slots: dict[str, Slot]
    body: Body | None = None


def essence(media_type: str) -> str:
    """A media type without its parameters."""
    return media_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    return essence(media_type).endswith(("/json", "+json", "/x-json")) or "/x-amz-json" in media_type
