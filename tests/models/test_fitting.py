import asyncio

import pytest

from engine.core.errors import ContextOverflow
from engine.core.model import Call, Message, Request, assistant
from engine.models.loading import FittedModel
from tests.support.scripted import answer
from tests.support.searching import PACK

STEPS = [m for i in range(6) for m in (assistant(None, Call(f"f{i}")), Message("tool", str(i), answers=Call(f"f{i}")))]
REQUEST = Request((*PACK.opening("The query.", ""), *STEPS), examples=((Message("user", "example"),),))


def fit(turns):
    class Narrow:
        async def complete(self, request):
            if len(request.turns()) > turns:
                raise ContextOverflow("too long")
            self.seen = request
            return answer()

    model = Narrow()
    return asyncio.run(FittedModel(model, PACK).complete(REQUEST)), model.seen


def test_examples_go_first():
    assert not fit(15)[0].trimmed
    completion, seen = fit(14)
    assert completion.trimmed and seen.examples == () and seen.messages == REQUEST.messages


def test_the_system_text_the_query_and_the_latest_step_stay():
    completion, seen = fit(4)
    assert completion.trimmed
    assert seen.messages[0] == REQUEST.messages[0]
    assert seen.messages[1].content == "The query.\n(5 earlier steps are left out to fit the context.)"
    assert seen.messages[2:] == REQUEST.messages[-2:]
    with pytest.raises(ContextOverflow):
        fit(3)
