"""How the tokens of a reply are chosen: by the model's generation config, except where the request says otherwise."""

from dataclasses import dataclass
from typing import Any

from engine.core.model import RETRY_TEMPERATURE
from engine.models.text import TextRequest

# What `generate` takes for a config that samples and names no `top_k`.
_TOP_K = 50
#: A lower temperature is greedy.
COLDEST = 1e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """The steps in the order in which they apply. Each default does nothing, and a temperature of 0 is greedy."""

    repetition_penalty: float = 1.0
    top_k: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0


def sampling_for(request: TextRequest, config: Any) -> Sampling:
    if request.on_policy:
        return Sampling(temperature=request.temperature or 1.0)
    own = (1.0 if config.temperature is None else config.temperature) if config.do_sample else 0.0
    own = max(own, RETRY_TEMPERATURE) if request.retry else own
    temperature = own if request.temperature is None else request.temperature
    penalty = float(config.repetition_penalty or 1)
    if temperature < COLDEST:
        return Sampling(repetition_penalty=penalty, temperature=0.0)
    # A `top_k` of 1 is another way to say greedy, which a retry must not be.
    if not config.do_sample or (config.top_k == 1 and request.retry):
        return Sampling(repetition_penalty=penalty, temperature=temperature, top_p=request.top_p or 1.0)
    return Sampling(
        repetition_penalty=penalty,
        top_k=_TOP_K if config.top_k is None else max(config.top_k, 0),
        temperature=temperature,
        top_p=request.top_p or config.top_p or 1.0,
        min_p=config.min_p or 0.0,
    )


def end_tokens(tokenizer: Any, config: Any) -> list[int]:
    """The tokenizer's end token, and those of the generation config."""
    ends = getattr(config, "eos_token_id", None)
    ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
    return list(dict.fromkeys(token for token in ends if token is not None))
