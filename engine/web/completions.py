"""Turn a request to `/v1/completions` into requests to the model, which goes on from each prompt as it is."""

from typing import Annotated, Literal

from pydantic import Field

from engine.core.errors import InputError
from engine.core.model import Completion, Request
from engine.core.streams import Listener
from engine.core.tools import derive_seed
from engine.inference.plan import Plan
from engine.models.plan import COMPLETIONS, HUGGING_FACE
from engine.web.choices import Ending, Outlet
from engine.web.parameters import MAX_CHOICES, Alternatives, Sampled, check_scores

#: OpenAI's default for this route.
_MAX_TOKENS = 16
Prompt = Annotated[str, Field(min_length=1)]


class Prompts(Sampled):
    prompt: Prompt | Annotated[list[Prompt], Field(min_length=1, max_length=MAX_CHOICES)]
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = Field(None, description="Only 1, or the same as `n`")
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[str]:
        """That of each choice."""
        return [
            text for text in ([self.prompt] if isinstance(self.prompt, str) else self.prompt) for _ in range(self.n)
        ]


class Continuation:
    def __init__(self, asked: Prompts, plan: Plan) -> None:
        _check(asked, plan)
        self._stops, rules, seeds = asked.stops, plan.rules(), asked.seeds()
        self.requests = [
            Request(
                messages=(),
                prompt=prompt,
                max_tokens=min(asked.max_tokens or _MAX_TOKENS, rules.max_tokens),
                seed=seeds[index % asked.n],
                session=f"text-{derive_seed(prompt)}",
                stop=asked.stops,
                alternatives=asked.logprobs,
                streamable=True,
                **asked.sampling(rules.temperature),
            )
            for index, prompt in enumerate(asked.prompts)
        ]

    def outlet(self, send: Listener) -> Outlet:
        return Outlet(send, self._stops)

    def ending(self, completion: Completion) -> Ending:
        return Ending.of(completion, self._stops)


def _check(asked: Prompts, plan: Plan) -> None:
    if plan.model.backbone not in (HUGGING_FACE, COMPLETIONS):
        raise InputError("model: this one takes only messages; use /v1/chat/completions")
    if len(asked.prompts) > MAX_CHOICES:
        raise InputError(f"n: the prompts may have {MAX_CHOICES} choices in all")
    if asked.best_of not in (None, 1, asked.n):
        raise InputError("best_of: every choice that is made is given, so it must equal `n`")
    if asked.logprobs is not None:
        check_scores(plan.model)
        if asked.echo:
            raise InputError("echo: a prompt's tokens have no `logprobs` here")
