"""Call a ToolBench or StableToolBench tool service, and read the `{error, response}` replies of its APIs."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from engine.core.concurrency import TryAgain, resending
from engine.core.errors import InputError, Outage, one_line
from engine.core.files import read_records
from engine.core.literals import encodable
from engine.core.tools import Code, Observation, Unsent
from engine.toolbench.queries import identifier, tool_path

_CODES = {
    "Timeout error...": Code.TIMEOUT,
    "API not working error...": Code.NOT_WORKING,
    "Unauthorized error...": Code.UNAUTHORIZED,
    "Unsubscribed error...": Code.UNSUBSCRIBED,
    "Too many requests error...": Code.TOO_MANY_REQUESTS,
    "Rate limit per minute error...": Code.RATE_LIMITED,
    "Message error...": Code.TOOL_ERROR,
    "request invalid, data error": Code.BAD_REPLY,
}
# ToolBench reports these failures as successes.
_CORRECTED_CODES = {
    "Rate limit error...": Code.TOO_MANY_REQUESTS,
    "Gateway error...": Code.NOT_WORKING,
    "Blocked error...": Code.UNAUTHORIZED,
    "Tool input parse error...": Code.BAD_INPUT,
}
_MARKERS = (
    ("API (not working)", "API not working error..."),
    ("Unauthorized", "Unauthorized error..."),
    ("unauthorized", "Unauthorized error..."),
    ("not subscribed", "Unsubscribed error..."),
    ("Too many requests", "Too many requests error..."),
    ("You have exceeded", "Rate limit error..."),
    ("being rate limited", "Rate limit error..."),
    ("Access restricted", "Rate limit error..."),
    ("error in the gateway", "Gateway error..."),
    ("Blocked User", "Blocked error..."),
)
_MESSAGE_KEYS = ("message", "messages", "info", "error", "errors", "detail")
_MAX_BARE_MESSAGE = 300
RATE_LIMIT_PAUSE = 10.0
_DOWN = "the tool service at SERVICE_URL is not available"
_BAD_REPLY = "request invalid, data error"


def observe(reply: dict[str, Any], *, compat: bool, reads: bool = True) -> Observation:
    """Refusals are guessed from words in an API's reply, so they do not show that a write was not done."""
    error = str(reply.get("error") or "")
    codes = _CODES if compat else _CODES | _CORRECTED_CODES
    code = next((code for start, code in codes.items() if error.startswith(start)), Code.OK)
    guessed = code in (Code.UNAUTHORIZED, Code.UNSUBSCRIBED, Code.TOO_MANY_REQUESTS) and not reads
    return Observation(json.dumps(reply), Code.TOOL_ERROR if guessed else code)


def error_in(result: object, *, compat: bool) -> str:
    """The `error` for a result of a direct call.

    ToolBench searches the whole result, so data that mentions an error fails. Without `compat`, only a
    short text or the message fields of an object are searched.
    """
    if compat:
        text, failed = str(result), "error" in str(result)
    elif isinstance(result, dict):
        text = " ".join(str(result[key]) for key in _MESSAGE_KEYS if result.get(key))
        failed = bool(result.get("error") or result.get("errors"))
    else:
        text, failed = (result if isinstance(result, str) and len(result) <= _MAX_BARE_MESSAGE else ""), False
    return next((error for marker, error in _MARKERS if marker in text), "Message error..." if failed else "")


def response_schema(root: str, address: tuple[str, ...]) -> Any:
    """The schema of an API's response, or None. Some tools have no file, and some an empty one."""
    category, tool, api = address
    path = Path(f"{tool_path(root, category, tool)}.json")
    for record in read_records(path) if path.is_file() else ():
        entries = record.get("api_list") if isinstance(record, dict) else None
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise InputError(f"{path}: expected an object with an `api_list` of names and schemas")
        for entry in entries:
            if identifier(str(entry.get("name"))) == api and entry.get("schema"):
                return entry["schema"]
    return None


def keep_known(value: Any, schema: Any) -> Any:
    """Remove, at every level, the keys that the schema lacks."""
    if isinstance(value, dict) and isinstance(schema, dict):
        return {key: keep_known(item, schema[key]) for key, item in value.items() if key in schema}
    if isinstance(value, list) and isinstance(schema, list) and schema:
        return [keep_known(item, schema[0]) for item in value]
    return value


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
            raise TryAgain(reply, pause=RATE_LIMIT_PAUSE)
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
