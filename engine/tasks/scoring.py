"""Score an attempt: whether its answer states the expected value, and whether its state and its calls are right."""

import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from engine.core.tools import clipped
from engine.core.trajectory import Score
from engine.tasks.suite import Case

#: The exact checks of a suite, as fields of `Score`.
CHECKS = ("answer", "state", "steps", "step_ratio")

#: Of a longer answer only the start and the end are read.
_MAX_READ = 20_000
_NEAR, _MAX_SHOWN = 60, 400
_BEFORE, _AFTER = r"(?<![\w])(?<!\w[-./:'])(?<!\d,(?=\d{3}))", r"(?![\w]|[-.:]\w|[/,]\d)"
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?")
_NUMBERS = re.compile(rf"{_BEFORE}(?<!-){_NUMBER.pattern}{_AFTER}")
_DECORATION = re.compile(r"""[*`"“”$€£\\{}]""")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_VERDICTS = {"yes", "no", "true", "false"}
_DENIED_BEFORE = re.compile(
    r"(?:\bnot|n't|\bnever|\bno longer|\bneither|\bnor|\brather than|\binstead of)(?: [\w']+){0,2} $", re.IGNORECASE
)
_DENIED_AFTER = re.compile(r" (?:is|was)(?: not|n't) (?:it\b|the\b|right|correct)", re.IGNORECASE)
_HEDGE = re.compile(r"\b(?:maybe|perhaps|possibly|(?:might|could|may) (?:also )?be)\b", re.IGNORECASE)
_ITEM = r"(?P<item>\w(?:[\w.:@'-]*\w)?)"
_JOINT = r"(?P<joint>,? (?:and/or|and|or|&) (?:(?:maybe|perhaps|possibly|to|else) )?|[,;] | ?[/|] ?)"
_NEXT, _PREVIOUS = re.compile(_JOINT + _ITEM + r"(?P<end>$|[.!?;)\n]|,| and | or )?"), re.compile(_ITEM + _JOINT + "$")
_BULLET = re.compile(r"^[ \t]*+(?:[-•]|\d+[.)]) (\S+?)[.,;]?[ \t]*$", re.MULTILINE)
_SMALL_WORDS = set(
    "a an the i it he she we they you there this that which who so yes no well okay sure however indeed also too "  # noqa: SIM905
    "is was has now then please thanks currently correct right more less".split()
)


def states(answer: str, expected: str, question: str = "") -> bool:
    """The value must stand as whole words, or as an equal number, and be neither denied nor one of several candidates.

    Of several numbers, only those in the first or the last sentence with a new one count: the others are working.
    A number that the `question` holds counts only as the last one. Yes and no must come first.
    """
    if len(answer) > _MAX_READ:
        answer = f"{answer[: _MAX_READ // 2]}…\n…{answer[-_MAX_READ // 2 :]}"
    text, wanted = _plain(answer), _plain(expected).strip().removesuffix(".")
    if not wanted or len(_HEDGE.findall(text)) > 1:
        return False
    if _NUMBER.fullmatch(wanted):
        mentions = _number_mentions(text, _value(wanted), _plain(question))
    else:
        pattern = re.compile(_BEFORE + re.escape(wanted) + _AFTER, re.IGNORECASE)
        found = [pattern.match(text.lstrip())] if wanted.casefold() in _VERDICTS else pattern.finditer(text)
        mentions = [each for each in found if each]
    bullets = [item.casefold() for item in _BULLET.findall(text)]
    if wanted.casefold() in bullets and len(set(bullets)) > 1:
        return False
    return any(not _is_denied(each) and not _is_listed(each) for each in mentions)


def _plain(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", _DECORATION.sub("", text).replace("\u2019", "'").replace("\u2212", "-"))


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _number_mentions(text: str, wanted: Decimal, question: str) -> list[re.Match[str]]:
    asked = {_value(found[0]) for found in _NUMBERS.finditer(question)}
    sentences = [list(_NUMBERS.finditer(sentence)) for sentence in _SENTENCE_END.split(text)]
    if wanted in asked:
        last = [found for numbers in sentences for found in numbers][-1:]
        return [found for found in last if _value(found[0]) == wanted]
    telling = [numbers for numbers in sentences if any(_value(found[0]) not in asked for found in numbers)]
    return [found for numbers in telling[:1] + telling[-1:] for found in numbers if _value(found[0]) == wanted]


def _around(mention: re.Match[str]) -> tuple[str, str]:
    text = mention.string
    return text[max(mention.start() - _NEAR, 0) : mention.start()], text[mention.end() : mention.end() + _NEAR]


def _is_denied(mention: re.Match[str]) -> bool:
    before, after = _around(mention)
    return bool(_DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after))


def _is_listed(mention: re.Match[str]) -> bool:
    """Whether a value of the same look stands beside this one, with a comma, a slash, `and` or `or` between them."""
    before, after = _around(mention)
    look = _look(mention[0])

    def is_peer(found: re.Match[str] | None, closed: bool) -> bool:
        if not found or found["item"].casefold() in _SMALL_WORDS or _look(found["item"]) != look:
            return False
        # Any small word may follow `and` or a comma, as in "assigned to alice and still open".
        return closed or look != "word" or " or " in found["joint"]

    following, previous = _NEXT.match(after), _PREVIOUS.search(before)
    if is_peer(following, following is not None and following["end"] is not None):
        return True
    if previous and previous["joint"] == ", " and re.search(r"\b(?:the|its|their) $", before[: previous.start()], re.I):
        return False
    return is_peer(previous, not after or after[0] in ".!?;,)\n" or after.startswith((" are ", " both ")))


def _look(item: str) -> str:
    if any(map(str.isdigit, item)):
        return "code" if any(map(str.isalpha, item)) else "number"
    return "name" if item[0].isupper() else "word"


def score(case: Case, *, answer: str | None, calls: Sequence[str] = (), state: Any = None) -> Score:
    """`calls` are the tools' names on the answer's path, without Finish. No `answer` is never a solution."""
    right_answer = is_right(answer, case.answer, case.question, exact=case.exact)
    right_state = None if case.state is None else bool(state == case.state)
    right_steps = ratio = None
    if case.steps is not None:
        expected = [step.name for step in case.steps]
        right_steps = list(calls) == expected if case.ordered else sorted(calls) == sorted(expected)
        ratio = len(calls) / len(expected) if expected and answer is not None else None
    deciding = (right_steps,) if case.answer is None and case.state is None else (right_answer, right_state)
    checks = [check for check in deciding if check is not None]
    solved = answer is not None and all(checks) if checks else None
    if solved is not False or answer is None:
        reason = None
    elif right_state is False:
        reason = f"The final state is {clipped(repr(state), _MAX_SHOWN)}, not {clipped(repr(case.state), _MAX_SHOWN)}."
    elif right_answer is False:
        reason = f"The answer {'is not' if case.exact else 'does not state'} {clipped(str(case.answer), _MAX_SHOWN)}."
    else:
        reason = f"The calls are not these: {', '.join(step.name for step in case.steps or ()) or 'none'}."
    return Score(
        solved=solved, answer=right_answer, state=right_state, steps=right_steps, step_ratio=ratio, reason=reason
    )


def read_state(environment: object) -> Any:
    """What the environment's `read_state()` gives, or None if it has no such method."""
    read = getattr(environment, "read_state", None)
    return read() if read else None


def is_right(answer: str | None, expected: str | None, question: str, *, exact: bool) -> bool | None:
    """None if nothing is expected. An answer in prose is right if it states the value, unless it must be `exact`."""
    if expected is None:
        return None
    return matches(answer, expected) or (not exact and states(answer or "", expected, question))


def matches(answer: str | None, expected: str) -> bool:
    """The whole answer must be the expected one, apart from case, outer spaces and a final full stop.

    Numbers are compared by value, so `12.0` matches `12`.
    """
    if answer is None:
        return False
    given, wanted = (text.strip().removesuffix(".").casefold() for text in (answer, expected))
    try:
        return given == wanted or Decimal(given) == Decimal(wanted)
    except InvalidOperation:
        return False
