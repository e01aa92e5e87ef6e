"""What two attempts must share to count as one vote, though no two answers in prose are spelt alike."""

import json
import re
from collections.abc import Hashable

from engine.core.calls import final_answer
from engine.core.literals import dump
from engine.core.tools import CALLER, FINISH, Code, unwrapped
from engine.core.trajectory import Node
from engine.search.expand import Search

_WORD = re.compile(r"-?\d+(?:[.,]\d+)*|\w+")
_SHORT_ANSWER_WORDS = 3


def ballot(search: Search, answer: Node) -> Hashable:
    """An attempt that changed something, or left calls to the caller, stands for those calls, in any order.

    Any other stands for what its answer adds to the question: its numbers, and its words that a tool gave. A very
    short answer without either stands for its words.
    """
    steps = answer.this_turn()
    deeds = [(each.name, each.arguments) for node in steps for each in node.changes if each.result.code == Code.OK]
    if answer.calls[-1][0].name != FINISH:
        deeds += [(call.name, call.values_or_empty()) for call, _ in answer.calls]
    if deeds or any(binding.source == CALLER for binding in search.task.bindings):
        return tuple(sorted(json.dumps(json.loads(dump(deed), parse_int=float), sort_keys=True) for deed in deeds))
    words = _words(final_answer(answer.finish))
    given = _words(" ".join(unwrapped(r.text) for n in answer.path() for r in n.results if r.code == Code.OK))
    facts = {word for word in words if word in given or word[-1].isdigit()}
    new = facts - _words(search.root.user or search.task.query)
    return frozenset(new or facts or (words if len(words) <= _SHORT_ANSWER_WORDS else ()))


def _words(text: str) -> set[str]:
    """`1,200.0` is `1200`."""
    return {re.sub(r",|\.0+$", "", word) for word in _WORD.findall(text.casefold())}
