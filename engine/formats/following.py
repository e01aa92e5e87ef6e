"""Follow a reply while it is being written, and send the reasoning, text and calls that `read_reply` will find in it.

A follower knows only the usual spelling of its model's own calls. At anything else it stops, and the rest of the reply
waits for the parser.
"""

from collections.abc import Callable, Sequence
from typing import Any

from engine.core.literals import read_literal
from engine.core.streams import Delta
from engine.core.tools import ToolSpec
from engine.formats.arguments import Arguments, Cursor, Keywords, Tags
from engine.formats.base import FINAL_CHANNEL, MARKERS, Format
from engine.formats.dialects import DIALECTS, HERMES, Channels, Marked
from engine.formats.hermes import Hermes
from engine.formats.incoming import Incoming, Reading
from engine.formats.native import Native
from engine.formats.sent import Sent
from engine.formats.toolllama import ToolLlama
from engine.formats.xlam import Xlam

_PYTHON_TAG, _CHANNEL, _MESSAGE = "<|python_tag|>", "<|channel|>", "<|message|>"
#: The parser takes a call in any dialect, so prose is safe to send only up to the first of these.
_OPENERS = (_PYTHON_TAG, _CHANNEL, *{d.marker for d in DIALECTS.values() if isinstance(d, Marked) and d.marker})
_BARE_JSON = Marked()


class Follower:
    def __init__(self, format: Format, tools: Sequence[ToolSpec]) -> None:
        self.sent = Sent(tools)
        self._text = Incoming()
        self._reading: Reading[None] | None = self._reply(format, tools)
        next(self._reading)

    def feed(self, piece: str) -> list[Delta]:
        """What can be sent now that the reply has grown by this piece."""
        if reading := self._reading:
            try:
                for character in piece:
                    reading.send(character)
            except (StopIteration, ValueError):
                self._reading = None
        return self.sent.news()

    def _reply(self, format: Format, tools: Sequence[ToolSpec]) -> Reading[None]:
        """The types are matched exactly, since a format of the user's may inherit from one and parse otherwise."""
        text = self._text
        yield from self._reasoning()
        dialect = format.habits.dialect if type(format) is Native else HERMES if type(format) is Hermes else None
        if not tools:
            yield from text.skip(FINAL_CHANNEL)
            yield from text.space()
            say = self.sent.stripped("text")
            while True:
                say((yield from text.pop()))
        elif isinstance(dialect, Marked):
            yield from self._marked(dialect)
        elif isinstance(dialect, Channels):
            yield from self._channel()
        elif type(format) is ToolLlama:
            yield from self._action()
        elif type(format) is Xlam:
            yield from self._xlam()

    def _reasoning(self) -> Reading[None]:
        text = self._text
        yield from text.space()
        for markers in MARKERS:
            if (yield from text.skip(markers.open)):
                yield from text.space()
                yield from text.until((markers.close,), self.sent.stripped("reasoning"))
                yield from text.skip(markers.close)
                yield from text.space()
                return

    def _prose(self, *ends: str) -> Reading[None]:
        """A reply that begins as JSON or as a list, in a code fence or not, may be calls without a marker."""
        text, say, fence = self._text, self.sent.stripped("text"), ""
        if (yield from text.skip("```")):
            fence = "```" + (yield from text.run(_in_name)) + (yield from text.space())
        if (yield from text.sees("{", "[")):
            if fence:
                raise ValueError("the fence may hold calls")
            return
        for character in fence:
            say(character)
        yield from text.until((*_OPENERS, *ends), say)

    def _marked(self, dialect: Marked) -> Reading[None]:
        text = self._text
        if dialect.opener:
            yield from text.skip(_PYTHON_TAG)
            if not (yield from text.sees("{", "[")):
                return (yield from self._prose())
        else:
            yield from self._prose(dialect.marker)
        yield from text.expect(dialect.begin)
        while True:
            yield from self._call(dialect)
            if dialect.opener and not dialect.begin:
                return None
            yield from text.take(dialect.between)

    def _call(self, dialect: Marked) -> Reading[None]:
        text = self._text
        yield from text.expect(dialect.head)
        if dialect.arguments is None:
            yield from text.expect("{", '"name"', ":")
            name = yield from text.quoted()
            yield from text.expect(",")
            if (yield from text.quoted()) not in ("arguments", "parameters"):
                raise ValueError("the arguments do not follow the name")
            yield from text.expect(":")
            yield from self._arguments(name, None)
            yield from text.expect("}")
        else:
            yield from text.space()
            name = yield from text.run(lambda character: _in_name(character) or character in ".-")
            if (yield from text.skip("[CALL_ID]")):
                yield from text.run(_in_name)
            yield from text.expect(dialect.middle)
            yield from self._arguments(name, dialect.arguments)
        yield from text.expect(dialect.tail)
        if isinstance(dialect.arguments, Tags):
            self.sent.end_call()

    def _channel(self) -> Reading[None]:
        text, taken = self._text, list[str]()
        if not (yield from text.sees(_CHANNEL, "to=")):
            return (yield from self._prose())
        yield from text.until((_MESSAGE,), taken.append)
        yield from text.skip(_MESSAGE)
        if _CHANNEL not in (header := "".join(taken)):
            raise ValueError("the header names no channel")
        if recipient := Channels.RECIPIENT.search(header):
            yield from self._arguments(recipient[1], None)
        elif f"{_CHANNEL}analysis" not in header:
            yield from text.space()
            yield from text.until(("<|end|>", *_OPENERS), self.sent.stripped("text"))

    def _action(self) -> Reading[None]:
        text = self._text
        yield from text.skip("Thought:")
        space = yield from text.space()
        if (space and not space.endswith("\n")) or not (yield from text.skip("Action:")):
            yield from text.until(("\nAction:", "Action:", "Action Input:"), self.sent.stripped("text"))
            if not (yield from text.skip("\nAction:")):
                return
        name = yield from text.run(lambda character: character != "\n")
        yield from text.expect("Action Input:")
        yield from self._arguments(name.strip(), None)

    def _xlam(self) -> Reading[None]:
        text = self._text
        if not (yield from text.skip("{")):
            return (yield from self._prose())
        if (yield from text.take('"thought"')):
            yield from text.expect(":", '"')
            yield from text.string(self.sent.verbatim)
            yield from text.expect(",")
        yield from text.expect('"tool_calls"', ":", "[")
        while True:
            yield from self._call(_BARE_JSON)
            yield from text.expect(",")

    def _arguments(self, name: str, style: Arguments | None) -> Reading[None]:
        """Arguments in tags do not show where they end, so their call is left open."""
        text, sent = self._text, self.sent
        if isinstance(style, Tags):
            sent.begin_call(name)
            while (yield from text.take(style.open)):
                yield from self._tag(style)
            return
        words = style if isinstance(style, Keywords) else None
        yield from text.expect(words.open if words else "{")
        sent.begin_call(name)
        close = words.close if words else "}"
        while not (yield from text.take(close)):
            yield from text.space()
            key = yield from text.run(_in_name) if words else text.quoted()
            yield from text.expect(words.equals if words else ":")
            yield from self._value(key, words)
            if not (yield from text.take(",")):
                yield from text.expect(close)
                break
        sent.end_call()

    def _value(self, key: str, words: Keywords | None) -> Reading[None]:
        text, sent, mark = self._text, self.sent, words.mark if words else ""
        if not (sent.takes_any_text(key) and (yield from text.take(mark or '"'))):
            literal = yield from text.literal(mark)
            sent.argument(key, _whole(literal, words.value) if words else _json_value(literal))
            return
        if mark:
            yield from text.until((mark,), sent.begin_text(key))
            yield from text.skip(mark)
        else:
            yield from text.string(sent.begin_text(key))
        sent.end_text()

    def _tag(self, tags: Tags) -> Reading[None]:
        text, sent, close = self._text, self.sent, tags.close.strip()
        key = (yield from text.run(lambda character: character not in '<>"\n')).strip()
        if sent.takes_any_text(key) and (yield from text.take(tags.middle)):
            if tags.middle.endswith("\n") and not (yield from text.skip("\n")):
                yield from text.skip("\r\n")
            yield from text.until((tags.close.rstrip(), close), sent.begin_text(key))
            sent.end_text()
        else:
            taken = [tags.open, key]
            yield from text.until((close,), taken.append)
            sent.argument(*_whole("".join(taken) + close, lambda cursor: tags.read(cursor, sent.schema)).popitem())
        yield from text.expect(close)


def _in_name(character: str) -> bool:
    return character.isalnum() or character == "_"


def _whole(text: str, read: Callable[[Cursor], Any]) -> Any:
    value = read(cursor := Cursor(text))
    if not cursor.at_end:
        raise ValueError("there is text after the value")
    return value


def _json_value(text: str) -> Any:
    (value,) = read_literal(f"[{text}]")
    return value
