import re
from pathlib import Path

import pytest

import engine
from engine import Case, Settings, Suite
from engine.formats.pack import load_pack
from engine.inference.plan import plan_run
from engine.models.checkpoint import Card, write_card
from tests.support.scripted import answer, call, give_up, reply

ROOT = Path(__file__).parents[2]


class Buyer:
    """Orders from the first supplier, or from the second once it has heard that an order failed."""

    async def complete(self, request):
        machine, *suppliers = re.findall(r"(?:for the|from|or) (\w+)", request.messages[1].content)
        results = [message.content for message in request.messages if message.role == "tool"]
        if not results:
            return reply(call("get_part", machine=machine))
        if len(results) == 1:
            retrying = request.messages[-1].role == "user"
            return reply(call("order", supplier=suppliers[retrying], part=re.search(r"K\d+", results[0])[0]))
        receipt = re.search(r"R\d+", results[1])
        return answer(receipt[0]) if receipt else give_up()


def test_backtracking_solves_the_flaky_cases_that_chains_lose(tmp_path):
    def solved(method):
        run = engine.infer(
            task="flaky", method=method, backbone_model=Buyer, local=True, output_answer_file=tmp_path / method
        )
        return [record.solved for record in run.records]

    assert 6 < sum(solved("CoT@3")) < 17
    assert solved("DFS_woFilter_w2") == [True] * 20


class Lighter:
    async def complete(self, request):
        lamps = re.findall(r"\d+", request.messages[1].content)
        return answer() if request.messages[2:] else reply(*(call("switch_on", lamp=int(lamp)) for lamp in lamps))


def test_the_example_suite_runs_from_its_file(tmp_path):
    task = f"{ROOT}/examples/suite.py:LAMPS"
    run = engine.infer(task=task, task_cases=3, backbone_model=Lighter, local=True, output_answer_file=tmp_path)
    assert [(record.solved, record.score.steps) for record in run.records] == [(True, True)] * 3


def test_the_manuals_agent_solves_its_suite():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text("utf-8"), re.DOTALL)[1], namespace)
    assert (namespace["result"].summary["cases"], namespace["result"].summary["solved"]) == (50, 1)


@pytest.mark.parametrize(("learned", "shown"), [("", "Never refund."), ("Be brief.", "Be brief.")])
def test_a_model_that_learned_no_system_text_gets_the_suites(tmp_path, learned, shown):
    pack = load_pack().model_copy(update={"system": learned, "protocol": "own"})
    write_card(str(tmp_path), Card(format="hermes", context=512), pack)
    suite = Suite(draw=lambda dice, split: [Case("Refund me.")], system="Never refund.")
    assert plan_run(Settings.load({"model": tmp_path, "task": suite})).pack.system == shown
