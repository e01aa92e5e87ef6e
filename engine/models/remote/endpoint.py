"""Send requests to an OpenAI-compatible server, with a pool of keys, backoff and `Retry-After`."""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import openai

from engine.core.errors import MAX_CAUSE, ContextOverflow, Outage, redact
from engine.core.literals import encodable
from engine.core.retry import MAX_WAIT, backoff
from engine.models.remote.keys import Credential

# How OpenAI, vLLM, SGLang and llama.cpp word a prompt that is too long.
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long", re.IGNORECASE)
_UNSUPPORTED = re.compile(r"unsupported|not supported|unrecognized|unknown|not permitted|not accepted", re.I)


@dataclass(slots=True)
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
        """Return the reply's JSON, which has at least one choice."""
        body = json.loads(encodable(json.dumps(body, ensure_ascii=False)))
        attempt = 0
        while True:
            key = await self._next_key()
            sent = {new: value for name, value in body.items() if (new := self._renamed.get(name, name))}
            headers = None
            try:
                reply = await key.client.post(path, body=sent, cast_to=object)
                if isinstance(reply, dict) and reply.get("choices"):
                    return reply
                cause = self._describe(f"the reply has no choices: {reply}")
            except (openai.APIConnectionError, json.JSONDecodeError) as error:
                cause = self._describe(f"{error} {error.__cause__ or ''}")
            except openai.APIStatusError as error:
                cause = self._describe(f"HTTP {error.status_code}: {error.body or error.message}")
                if error.status_code in (401, 403) or error.code == "insufficient_quota":
                    key.refused = cause
                    continue
                if error.status_code not in (408, 409, 429) and error.status_code < 500:
                    self._adapt(sent, cause)
                    continue
                headers = error.response.headers
            delay = backoff(attempt, headers)
            key.ready_at = max(key.ready_at, time.monotonic() + delay)
            attempt += 1
            if attempt > self._retries + len(self._keys) - 1:
                raise Outage(f"the model endpoint failed {attempt} times; last: {cause}")

    async def _next_key(self) -> _Key:
        """Take the keys in turn, passing over those that are refused or have to wait."""
        while usable := [key for key in self._keys if key.refused is None]:
            now = time.monotonic()
            key = min(usable, key=lambda key: max(key.ready_at, now))
            if key.ready_at <= now:
                self._keys.append(self._keys.pop(self._keys.index(key)))
                return key
            if key.ready_at - now > MAX_WAIT:
                raise Outage(f"the model endpoint asks for a pause of {key.ready_at - now:.0f} s")
            await asyncio.sleep(key.ready_at - now)
        raise Outage(f"the model endpoint refused every key; last: {self._keys[-1].refused}")

    def _adapt(self, sent: dict[str, Any], cause: str) -> None:
        """Learn from a refusal what this server takes. Raises if there is nothing to learn."""
        if _OVERFLOW.search(cause):
            raise ContextOverflow(cause)
        refused = _UNSUPPORTED.search(cause)
        if "max_tokens" in sent and "max_tokens" in cause and (refused or "max_completion_tokens" in cause):
            self._renamed["max_tokens"] = "max_completion_tokens"
        elif "seed" in sent and "seed" in cause and refused:
            self._renamed["seed"] = None
        else:
            raise Outage(f"the model endpoint refused the request: {cause}")

    def _describe(self, text: str) -> str:
        return " ".join(redact(text, self._secrets).split())[:MAX_CAUSE]

    async def aclose(self) -> None:
        for key in self._keys:
            await key.client.close()
