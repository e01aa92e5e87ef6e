"""Call APIs through a ToolBench or StableToolBench tool service."""

import asyncio
import json
from dataclasses import replace
from typing import Any

import httpx

from engine.core.errors import Outage, one_line
from engine.core.literals import encodable
from engine.core.retry import MAX_WAIT, backoff
from engine.core.tools import Code, Observation, Unsent
from engine.toolbench.replies import observe

RETRIES = 3
RATE_LIMIT_PAUSE = 10.0
_BAD_REPLY = "request invalid, data error"


class ToolService:
    """A request is sent again only if the service did not act on it: no connection, 429, 503, or its rate limit."""

    def __init__(self, url: str, key: str, *, strip: str, compat: bool, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._url = url
        self._key = key
        self._strip = strip
        self._compat = compat
        # The toolbox holds each call to its time limit, and the number of searches bounds the connections.
        self._client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=10), limits=httpx.Limits(max_connections=None)
        )

    def host(self, address: tuple[str, ...]) -> str:
        return httpx.URL(self._url).netloc.decode()

    async def call(self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float) -> Observation:
        category, tool, api = address
        body = {
            "category": category,
            "tool_name": tool,
            "api_name": api,
            "tool_input": encodable(json.dumps(arguments, ensure_ascii=False)),
            "strip": self._strip,
            "toolbench_key": self._key,
        }
        for attempt in range(RETRIES + 1):
            try:
                async with asyncio.timeout(timeout):
                    response, content = await self._post(body)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                cause, pause = one_line(error), backoff(attempt)
            except httpx.HTTPError as error:
                raise Outage(f"the tool service broke off a call: {one_line(error)}") from None
            else:
                cause, pause = f"HTTP {response.status_code}", backoff(attempt, response.headers)
                if response.status_code in (401, 403):
                    raise Unsent(f"the tool service refused the key ({cause}); check --toolbench_key")
                if response.status_code not in (429, 503):
                    observation = self._observe(response.status_code, content)
                    if observation.code != Code.RATE_LIMITED or attempt == RETRIES or self._compat:
                        return replace(observation, simulated="x-toolgrove-simulated" in response.headers)
                    pause = RATE_LIMIT_PAUSE
            if attempt == RETRIES or pause > MAX_WAIT:
                break
            await asyncio.sleep(pause)
        raise Unsent(f"the tool service at SERVICE_URL is not available: {cause}")

    async def _post(self, body: dict[str, str]) -> tuple[httpx.Response, bytes]:
        """The content is empty if it is over the size limit."""
        content = bytearray()
        async with self._client.stream("POST", self._url, json=body, headers={"toolbench_key": self._key}) as reply:
            async for chunk in reply.aiter_bytes():
                content += chunk
                if len(content) > self._max_bytes:
                    return reply, b""
        return reply, bytes(content)

    def _observe(self, status: int, content: bytes) -> Observation:
        if status != 200:
            return Observation.failure(f"{_BAD_REPLY}. status_code={status}", Code.BAD_REPLY)
        try:
            reply = json.loads(content)
            if isinstance(reply, dict):
                return observe(reply, compat=self._compat)
        except (ValueError, RecursionError):
            pass
        return Observation.failure(_BAD_REPLY, Code.BAD_REPLY)

    async def aclose(self) -> None:
        await self._client.aclose()
