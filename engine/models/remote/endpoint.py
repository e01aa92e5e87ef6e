"""Send requests to an OpenAI-compatible server, with a pool of keys, backoff and `Retry-After`."""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import openai

from engine.core.errors import MAX_CAUSE, ContextOverflow, Outage, redact
from engine.core.literals import encodable
from engine.core.retry import MAX_WAIT, backoff
from engine.models.remote.keys import Credential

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
# A request can do without these.
_DISPENSABLE = ("temperature", "seed", "tool_choice", "reasoning_effort", "chat_template_kwargs")


class Refused(Outage):
    """The server will not take the request as it is."""


@dataclass(slots=True, eq=False)
class _Key:
    client: openai.AsyncOpenAI
    ready_at: float = 0.0
    refused: str | None = None


class Endpoint:
    """The SDK's own retries are off: they would wait on one key while another is free."""

    def __init__(self, credentials: Sequence[Credential], *, retries: int, timeout: float) -> None:
        self._secrets = [credential.api_key.get_secret_value() for credential in credentials]
        self._keys = [
            _Key(
                openai.AsyncOpenAI(
                    api_key=secret,
                    base_url=credential.api_base,
                    organization=credential.organization,
                    max_retries=0,
                    timeout=timeout,
                )
            )
            for credential, secret in zip(credentials, self._secrets, strict=True)
        ]
        self._retries = retries
        self._renamed: dict[str, str | None] = {}

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Return the reply's JSON, whose first choice has a message or a text. A field that is None is not sent.

        Raises `ContextOverflow`, `Refused` or `Outage`.
        """
        body = json.loads(encodable(json.dumps({k: v for k, v in body.items() if v is not None}, ensure_ascii=False)))
        attempt = 0
        # A 403 may be about this request alone, as when it is flagged, so the key stays in the pool.
        forbidden: dict[_Key, str] = {}
        while True:
            key = await self._next_key(forbidden)
            sent = {new: value for name, value in body.items() if (new := self._renamed.get(name, name))}
            headers = None
            try:
                reply = await key.client.post(path, body=sent, cast_to=object)
                if _is_whole(reply):
                    return cast(dict[str, Any], reply)
                cause = self._describe(f"the reply holds an error or no message: {reply}")
                if _OVERFLOW.search(cause):
                    raise ContextOverflow(cause)
            except (openai.APIConnectionError, json.JSONDecodeError) as error:
                cause = self._describe(f"{error} {error.__cause__ or ''}")
            except openai.APIStatusError as error:
                status = error.status_code
                cause = self._describe(f"HTTP {status}: {error.body or error.message}")
                if status == 401 or error.code == "insufficient_quota":
                    key.refused = cause
                    continue
                if status == 403:
                    forbidden[key] = cause
                    continue
                lasting = status == 500 and (_OVERFLOW.search(cause) or _TEMPLATE_REFUSAL.search(cause))
                if lasting or (status not in (408, 409, 429) and status < 500):
                    self._adapt(sent, cause)
                    continue
                headers = error.response.headers
            delay = backoff(attempt, headers)
            key.ready_at = max(key.ready_at, time.monotonic() + delay)
            attempt += 1
            if attempt > self._retries + len(self._keys) - 1:
                raise Outage(f"the model endpoint failed {attempt} times; last: {cause}")

    async def _next_key(self, forbidden: dict[_Key, str]) -> _Key:
        """Take the keys in turn, passing over those that are refused or have to wait."""
        while usable := [key for key in self._keys if key.refused is None and key not in forbidden]:
            now = time.monotonic()
            key = min(usable, key=lambda key: max(key.ready_at, now))
            if key.ready_at <= now:
                self._keys.append(self._keys.pop(self._keys.index(key)))
                return key
            if key.ready_at - now > MAX_WAIT:
                raise Outage(f"the model endpoint asks for a pause of {key.ready_at - now:.0f} s")
            await asyncio.sleep(key.ready_at - now)
        if forbidden:
            raise Outage(f"the model endpoint forbade the request: {forbidden.popitem()[1]}")
        raise Outage(f"the model endpoint refused every key; last: {self._keys[-1].refused}")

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
