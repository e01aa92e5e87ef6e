"""Notice a server that shortens prompts without saying so, as Ollama does past its context."""

from typing import Any

_MAX_SESSIONS = 4096


class Truncation:
    """A conversation that has only grown since its last request must have more prompt tokens."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[list[int], int]] = {}

    def seen(self, session: str, parts: list[Any], tokens: int) -> bool:
        """`parts` are the request's tools and then its messages."""
        marks = [hash(repr(part)) for part in parts]
        earlier, before = self._last.pop(session, ([], 0))
        self._last[session] = marks, tokens
        if len(self._last) > _MAX_SESSIONS:
            del self._last[next(iter(self._last))]
        # Templates drop earlier reasoning once the user has spoken again, and the prompt may then shrink.
        grown = len(marks) > len(earlier) and marks[: len(earlier)] == earlier and parts[-1]["role"] != "user"
        return grown and 0 < tokens <= before
