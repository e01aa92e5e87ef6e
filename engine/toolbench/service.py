"""Call APIs through a ToolBench or StableToolBench tool service."""

import asyncio
import json
from dataclasses import replace
from typing import Any

import httpx

from engine.core.errors import Outage, one_line
from engine.core.literals import encodable
from engine.core.tools import Code, Observation, Unsent
from engine.toolbench.replies import observe
from engine.tools.resending import Busy, resending

RATE_LIMIT_PAUSE = 10.0
_DOWN = "the tool service at SERVICE_URL is not available"
_BAD_REPLY = "request invalid, data error"


class ToolService:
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

    async def call(
        self, address: tuple[str, ...], arguments: dict[str, Any], timeout: float, *, reads: bool = False
    ) -> Observation:
        category, tool, api = address
        body = {
            "category": category,
            "tool_name": tool,
            "api_name": api,
            "tool_input": encodable(json.dumps(arguments, ensure_ascii=False)),
            "strip": self._strip,
            "toolbench_key": self._key,
        }
        return await resending(lambda attempt: self._try(body, timeout, reads), reads=reads)

    async def _try(self, body: dict[str, str], timeout: float, reads: bool) -> Observation:
        try:
            async with asyncio.timeout(timeout):
                response, content = await self._post(body)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unsent(f"{_DOWN}: {one_line(error)}") from None
        except httpx.HTTPError as error:
            raise Outage(f"the tool service broke off a call: {one_line(error)}") from None
        status = response.status_code
        if status in (401, 403):
            raise Unsent(f"the tool service refused the key (HTTP {status}); check --toolbench_key", lasting=True)
        if status in (429, 503):
            # A gateway also gives 503 for a service that stopped while it was at work.
            cause = f"{_DOWN}: HTTP {status}"
            raise Unsent(cause, response.headers) if status == 429 or reads else Outage(cause)
        reply = replace(self._observe(status, content, reads), simulated="x-toolgrove-simulated" in response.headers)
        if reply.code == Code.RATE_LIMITED and not self._compat:
            raise Busy(reply, pause=RATE_LIMIT_PAUSE)
        return reply

    async def _post(self, body: dict[str, str]) -> tuple[httpx.Response, bytes]:
        """The content is empty if it is over the size limit."""
        content = bytearray()
        async with self._client.stream("POST", self._url, json=body, headers={"toolbench_key": self._key}) as reply:
            async for chunk in reply.aiter_bytes():
                content += chunk
                if len(content) > self._max_bytes:
                    return reply, b""
        return reply, bytes(content)

    def _observe(self, status: int, content: bytes, reads: bool) -> Observation:
        if status != 200:
            return Observation.failure(f"{_BAD_REPLY}. status_code={status}", Code.BAD_REPLY)
        try:
            reply = json.loads(content, parse_constant=str)
            if isinstance(reply, dict):
                return observe(reply, compat=self._compat, reads=reads)
        except (ValueError, RecursionError):
            pass
        return Observation.failure(_BAD_REPLY, Code.BAD_REPLY)

    async def aclose(self) -> None:
        await self._client.aclose()
