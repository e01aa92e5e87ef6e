"""The objects of a spec that describe a request, and the arguments that they are turned into."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from engine.tools.openapi.routes import Slot
from engine.tools.references import Schema

Style = Literal["matrix", "label", "simple", "form", "spaceDelimited", "pipeDelimited", "tabDelimited", "deepObject"]


class Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """In YAML, a key with nothing after it is null."""
        given = {} if given is None else given
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Variable(Part):
    default: str | None = None
    enum: list[str] = []

    @property
    def value(self) -> str | None:
        return self.enum[0] if self.default is None and self.enum else self.default


class Server(Part):
    url: str
    variables: dict[str, Variable] = {}


class Styled(Part):
    style: Style | Literal["cookie"] | None = None
    explode: bool | None = None
    reserved: bool | None = Field(None, alias="allowReserved")
    inner: tuple[str, ...] = ()

    def slot(self, place: str, name: str) -> Slot:
        style = self.style or ("simple" if place in ("path", "header") else "form")
        explode = style in ("form", "cookie") if self.explode is None else self.explode
        return Slot(place, name, style, explode, bool(self.reserved) and place in ("query", "field"), self.inner)


class Encoding(Styled):
    content_type: str = Field("", alias="contentType")
    headers: dict[str, Any] = {}


class Media(Part):
    definition: Any = Field(None, alias="schema")
    encoding: dict[str, Encoding] = {}


class RequestBody(Part):
    description: Any = None
    required: bool = False
    content: dict[str, Any] = {}
    #: Swagger has the schema here, and no `content`.
    definition: Any = Field(None, alias="schema")


class Parameter(Styled):
    name: str
    place: Literal["path", "query", "header", "cookie"] = Field(alias="in")
    description: Any = None
    required: bool = False
    definition: Any = Field(None, alias="schema")
    content: dict[str, Any] = {}
    example: Any = None
    examples: Any = None


class Arguments:
    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        self.schemas: dict[str, Any] = {}
        self.required: list[str] = []

    def add(self, slot: Slot, schema: Any, *, required: bool) -> None:
        """A name that is used in two places gets its place in front the second time."""
        name = f"{slot.owner}_{slot.name}" if slot.owner else slot.name
        while name in self.slots:
            name = f"{'body' if slot.place == 'field' else slot.place}_{name}"
        self.slots[name], self.schemas[name] = slot, schema
        self.required += [name] if required else []


def offered(schema: Any, **notes: Any) -> Schema:
    """The schema of a parameter or a whole body, which `readOnly` does not hide."""
    return {"allOf": [schema], "readOnly": False} | {key: note for key, note in notes.items() if note is not None}
