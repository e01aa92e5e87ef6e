"""The parameters that OpenAI's APIs share. Any other is refused, and so is a value that cannot be honoured."""

import random
from typing import Annotated, Any, Literal

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import SchemaError
from llguidance import LLMatcher
from pydantic import BaseModel, ConfigDict, Field, model_validator

from engine.core.errors import MAX_CAUSE, InputError
from engine.core.literals import Json
from engine.core.tools import ToolSpec, derive_seed
from engine.formats.grammar import json_grammar
from engine.models.plan import HUGGING_FACE, ModelPlan
from engine.web.agent import Seed

MAX_CHOICES = 32
MAX_ALTERNATIVES = 20
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Tokens = Annotated[int, Field(ge=1, le=1 << 20)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Stop = Annotated[str, Field(max_length=256)]
Zero = Annotated[float, Field(ge=0, le=0)]


class Closed(BaseModel):
    """A field that is null counts as left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Closed):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Asked(Closed):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: Seed | None = None
    user: str | None = None


class Labelled(Closed):
    """These say nothing about the reply."""

    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Literal["in_memory"] = "in_memory"
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = Field(False, description="The service stores nothing")


class Sampled(Asked):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Tokens | None = Field(None, description="Lowered to the service's --max_new_tokens")
    stop: Annotated[list[Stop], Field(max_length=4)] | Stop = []
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logit_bias: dict[str, Zero] = {}

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def sampling(self, usual_temperature: float | None) -> Json:
        """As fields of a `Request`. A `top_p` of 0 leaves only the likeliest token."""
        temperature = usual_temperature if self.temperature is None else self.temperature
        return {"temperature": 0.0 if self.top_p == 0 else temperature, "top_p": self.top_p or None}

    def seeds(self) -> list[int]:
        """One for each choice."""
        first = random.getrandbits(31) if self.seed is None else derive_seed(self.seed)
        return [first, *(derive_seed(first, index) for index in range(1, self.n))]


class Function(Closed):
    type: Literal["function"] = Field("function", description="Open WebUI repeats it within a chat's function")
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    response: Any = Field(None, exclude=True, description="A label that BFCL's harness sends; the model never sees it")

    def spec(self) -> ToolSpec:
        implied: Json = {"type": "object", "properties": {}}
        schema = {key: value for key, value in implied.items() if key not in self.parameters} | self.parameters
        _check_schema(schema, f"tools: {self.name}: parameters")
        if schema["type"] != "object":
            raise InputError(f"tools: {self.name}: parameters must be of type object")
        return ToolSpec(self.name, self.description, schema)


class Shape(Closed):
    """A reply always fits the schema, whether or not it is `strict`."""

    name: Name
    description: str = ""
    fields: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False

    def checked(self) -> Json:
        _check_schema(self.fields, "response_format: the schema")
        if problem := LLMatcher.validate_grammar(json_grammar(self.fields)):
            raise InputError(f"response_format: the schema has no grammar: {problem.splitlines()[0][:MAX_CAUSE]}")
        return self.fields


def _check_schema(schema: Json, place: str) -> None:
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(()))
    except SchemaError as error:
        raise InputError(f"{place} is not a JSON Schema: {error.message[:200]}") from None


def check_scores(model: ModelPlan) -> None:
    if model.backbone != HUGGING_FACE:
        raise InputError("logprobs: only a local model gives them")
