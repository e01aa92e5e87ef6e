"""Send requests to an OpenAI-compatible server, with a pool of keys, backoff and `Retry-After`."""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import openai

from engine.core.concurrency import MAX_WAIT, TryAgain, backoff, retrying
from engine.core.errors import MAX_CAUSE, ContextOverflow, Outage, redact
from engine.core.literals import encodable
from engine.core.model import RETRY_TEMPERATURE
from engine.models.remote.replies import check_not_empty, read_usage
from engine.models.settings import NO_KEY, Credential
from engine.models.text import Text, TextRequest

# How OpenAI, Anthropic, Google, vLLM, SGLang and llama.cpp word a prompt that is too long.
_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|maximum (model|prompt) length|(prompt|input) is too long"
    r"|exceeds? the maximum number of tokens|too many input tokens",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(
    r"unsupported|not support|unrecogni[sz]ed|unknown|unexpected|deprecated|extra_forbidden|\bonly\b"
    r"|not (permitted|accepted|allowed)|invalid (value|parameter|argument|tool_choice)",
    re.IGNORECASE,
)
# llama.cpp gives status 500 when a chat template refuses the turns.
_TEMPLATE_REFUSAL = re.compile(r"must alternate|raise_exception|jinja", re.IGNORECASE)
_DOUBT_SECONDS = 300
_NO_KEY_SENT = "; it was sent none: give --api_key, or set OPENAI_BASE_URL to the endpoint that OPENAI_API_KEY is for"
# A request can do without these.
_DISPENSABLE = ("temperature", "seed", "tool_choice", "reasoning_effort", "chat_template_kwargs")


class Refused(Outage):
    """The server will not take the request as it is."""


@dataclass(slots=True, eq=False)
class _Key:
    client: openai.AsyncOpenAI
    ready_at: float = 0.0
    doubted_until: float = 0.0


class Endpoint:
    """The SDK's own retries are off: they would wait on one key while another is free."""

    def __init__(self, credentials: Sequence[Credential], *, retries: int, timeout: float) -> None:
        self._secrets = [secret for credential in credentials for secret in credential.secrets()]
        self._keyed = any(credential.api_key.get_secret_value() != NO_KEY for credential in credentials)
        self._timeout = timeout
        self._keys = [
            _Key(
                openai.AsyncOpenAI(
                    api_key=credential.api_key.get_secret_value(),
                    base_url=credential.api_base,
                    organization=credential.organization,
                    max_retries=0,
                    timeout=timeout,
                )
            )
            for credential in credentials
        ]
        self._retries = retries
        self._renamed: dict[str, str | None] = {}

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Return the reply's JSON, whose first choice has a message or a text. A field that is None is not sent.

        Raises `ContextOverflow`, `Refused` or `Outage`.
        """
        body = json.loads(encodable(json.dumps({k: v for k, v in body.items() if v is not None}, ensure_ascii=False)))
        return await retrying(partial(self._try, path, body, {}), self._retries + len(self._keys) - 1)

    async def _try(self, path: str, body: dict[str, Any], denied: dict[_Key, str], attempt: int) -> dict[str, Any]:
        """A refused key or parameter costs no try. After a failure the key rests, and the next try takes another."""
        while True:
            key, headers = await self._next_key(denied), None
            sent = {new: value for name, value in body.items() if (new := self._renamed.get(name, name))}
            try:
                # The client's own limit is on each read, which a server that trickles never reaches.
                async with asyncio.timeout(self._timeout):
                    reply = await key.client.post(path, body=sent, cast_to=object)
                if _is_whole(reply):
                    return cast(dict[str, Any], reply)
                cause = self._describe(f"the reply holds an error or no message: {reply}")
                if _OVERFLOW.search(cause):
                    raise ContextOverflow(cause)
            except TimeoutError:
                cause = f"the request timed out after {self._timeout:g} s"
            except (openai.APIConnectionError, json.JSONDecodeError) as error:
                cause = self._describe(f"{error} {error.__cause__ or ''}")
            except openai.APIStatusError as error:
                status = error.status_code
                cause = self._describe(f"HTTP {status}: {error.body or error.message}")
                if status in (401, 403) or error.code == "insufficient_quota":
                    denied[key] = cause
                    # A 403 may be about this request alone, as when it is flagged.
                    key.doubted_until = 0 if status == 403 else time.monotonic() + _DOUBT_SECONDS
                    continue
                lasting = status == 500 and (_OVERFLOW.search(cause) or _TEMPLATE_REFUSAL.search(cause))
                if lasting or (status not in (408, 409, 429) and status < 500):
                    self._adapt(sent, cause)
                    continue
                headers = error.response.headers
            key.ready_at = max(key.ready_at, time.monotonic() + backoff(attempt, headers))
            raise TryAgain(Outage(f"the model endpoint failed {attempt + 1} times; last: {cause}"), pause=0)

    async def _next_key(self, denied: dict[_Key, str]) -> _Key:
        """Take the keys in turn. One that was refused lately is tried only when no other is left."""
        while left := [key for key in self._keys if key not in denied]:
            now = time.monotonic()
            key = min(left, key=lambda key: (key.doubted_until > now, max(key.ready_at, now)))
            if key.ready_at <= now:
                self._keys.append(self._keys.pop(self._keys.index(key)))
                return key
            if key.ready_at - now > MAX_WAIT:
                raise Outage(f"the model endpoint asks for a pause of {key.ready_at - now:.0f} s")
            await asyncio.sleep(key.ready_at - now)
        advice = "" if self._keyed else _NO_KEY_SENT
        raise Outage(f"the model endpoint refused every key; last: {denied.popitem()[1]}{advice}")

    def _adapt(self, sent: dict[str, Any], cause: str) -> None:
        """Learn from a refusal what this server takes. Raises if there is nothing to learn."""
        if _OVERFLOW.search(cause):
            raise ContextOverflow(cause)
        refused = _UNSUPPORTED.search(cause)
        named = [name for name in _DISPENSABLE if name in sent and re.search(rf"\b{name}\b", cause, re.IGNORECASE)]
        if "max_tokens" in sent and "max_tokens" in cause and (refused or "max_completion_tokens" in cause):
            self._renamed["max_tokens"] = "max_completion_tokens"
        elif named and (refused or named != ["temperature"]):
            self._renamed |= dict.fromkeys(named)
        else:
            raise Refused(f"the model endpoint refused the request: {cause}")

    def _describe(self, text: str) -> str:
        return " ".join(redact(text, self._secrets).split())[:MAX_CAUSE]

    async def aclose(self) -> None:
        for key in self._keys:
            await key.client.close()


def _is_whole(reply: Any) -> bool:
    """Gateways report an upstream failure with status 200."""
    choices = reply.get("choices") if isinstance(reply, dict) and not reply.get("error") else None
    choice = choices[0] if choices and isinstance(choices, list) else None
    if not isinstance(choice, dict) or choice.get("error") or choice.get("finish_reason") == "error":
        return False
    return isinstance(choice.get("message"), dict) or isinstance(choice.get("text"), str)


class RemoteCompletions:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint = endpoint
        self._model = model

    async def generate(self, request: TextRequest) -> Text:
        temperature = RETRY_TEMPERATURE if request.temperature is None and request.retry else request.temperature
        body = {
            "model": self._model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens + (request.reasoning.tokens if request.reasoning else 0),
            "temperature": temperature,
            "top_p": request.top_p,
            "seed": request.seed,
            "stop": request.stop or None,
        }
        reply = await self._endpoint.post("/completions", body)
        choice, usage = reply["choices"][0], read_usage(reply)
        check_not_empty(choice, choice["text"])
        return Text(choice["text"], usage, cut=choice.get("finish_reason") == "length")

    async def aclose(self) -> None:
        await self._endpoint.aclose()
