"""An action happens once: through backtracking, kills, reruns and a second writer."""

import asyncio
import json
import multiprocessing
import random
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import engine
from engine.inference.reading import find_runs
from tests.support import ledger, scripted
from tests.support.processes import wait_until
from tests.support.scripted import Script, answer, call, give_up, reply

TOOLS = """
import os, pathlib, time
from engine import action

LEDGER = pathlib.Path(__file__).with_name("ledger")

@action
def pay(to: str) -> str:
    with LEDGER.open("a") as ledger:
        ledger.write(to + "\\n")
    while LEDGER.with_name("hold").exists():
        time.sleep(0.02)
    return "paid"
"""


@pytest.fixture
def payments(tmp_path):
    """The flags of a run in which each of 20 queries pays once, and a function that reads the ledger."""
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "ledger").touch()
    queries = [{"query": json.dumps({"name": "pay", "to": f"payee{n}"})} for n in range(20)]
    (tmp_path / "queries.json").write_text(json.dumps(queries))
    flags = ["infer", "--backbone_model", f"{scripted.__file__}:Obedient", "--tools", tmp_path / "tools.py", "--local"]
    flags += ["--input_query_file", tmp_path / "queries.json", "--output_answer_file", tmp_path / "run"]
    return list(map(str, flags)), lambda: (tmp_path / "ledger").read_text().split()


def test_a_bare_action_is_never_replayed(tmp_path):
    def database():
        return closing(sqlite3.connect(tmp_path / "bank", isolation_level=None))

    class Bank(engine.Tool):
        @engine.action
        def pay(self, to: str) -> str:
            with database() as bank:
                bank.execute("insert into paid values (?)", [to])
            return "paid"

    with database() as bank:
        bank.execute("create table paid (name)")
        ann, bob, cy, dee = (reply(call("pay", to=name)) for name in ("ann", "bob", "cy", "dee"))
        model = Script(ann, bob, cy, give_up(), dee, answer())
        settings = {"tools": [Bank], "method": "DFS_woFilter_w2", "output_answer_file": tmp_path / "run", "local": True}
        assert engine.infer("Pay.", backbone_model=lambda: model, **settings).summary["answered"] == 1
        assert [name for (name,) in bank.execute("select name from paid")] == ["ann", "bob", "cy", "dee"]


def test_a_bare_action_promises_no_isolation(cli, payments):
    flags, _ = payments
    assert "irreversible" in cli("tools", "list", "--tools", flags[flags.index("--tools") + 1])[1]


def test_the_same_command_twice_at_once_pays_once(cli, payments, tmp_path):
    flags, paid = payments
    (tmp_path / "hold").touch()
    with subprocess.Popen([sys.executable, "-m", "engine", *flags]) as first:
        try:
            wait_until(paid)
            code, _, err = cli(*flags, "--tool_timeout", 1)
        finally:
            (tmp_path / "hold").unlink()
    assert (code, first.returncode) == (2, 0) and f"process {first.pid}" in err
    assert sorted(paid()) == sorted(f"payee{n}" for n in range(20))


def test_following_the_advice_after_an_edit_pays_nothing_again(cli, payments, tmp_path):
    flags, paid = payments
    cli(*flags, "--limit", 2)
    (tmp_path / "tools.py").write_text(TOOLS + "# A comment.\n")
    code, _, err = cli(*flags)
    assert code == 2 and "--overwrite" not in err and "another folder" not in err
    code, _, refusal = cli(*flags, "--overwrite")
    assert code == 2 and "forget" not in refusal
    assert cli(*flags, *re.search("`(--unchanged .*?)`", err)[1].split())[0] == cli(*flags)[0] == 0
    assert sorted(paid()) == sorted(f"payee{n}" for n in range(20))


def test_a_call_that_ctrl_c_cut_short_is_listed_as_in_doubt(cli, payments, tmp_path):
    flags, paid = payments
    (tmp_path / "hold").touch()
    with subprocess.Popen([sys.executable, "-m", "engine", *flags, "--limit", "1"]) as first:
        wait_until(paid)
        first.send_signal(signal.SIGINT)
    (tmp_path / "hold").unlink()
    doubt = {"name": "pay", "arguments": {"to": "payee0"}}
    for _ in range(2):
        _, out, err = cli(*flags, "--limit", 1, "--json")
        assert json.loads(out)["in_doubt"] == [{"query_id": "0", **doubt}] and "In doubt" in err
    assert json.loads((tmp_path / "run/records/0.json").read_text())["in_doubt"] == [doubt] and paid() == ["payee0"]


def test_the_model_cannot_repeat_a_call_that_is_in_doubt(tmp_path):
    paid = []

    async def pay(to: str) -> None:
        paid.append(to)
        await asyncio.sleep(5 if to == "ann" else 0)

    ann, bob = (reply(call("pay", to=name)) for name in ("ann", "bob"))
    model = Script(ann, ann, bob, answer())
    run = engine.infer(
        "Pay.", backbone_model=lambda: model, tools=[pay], tool_timeout=0.2, output_answer_file=tmp_path, local=True
    )
    assert paid == ["ann", "bob"] and [each["arguments"] for each in run.records[0].in_doubt] == [{"to": "ann"}]


def test_a_state_that_a_resumed_case_has_lost_is_not_scored(tmp_path):
    class Lamp(engine.Tool):
        lit = False

        @engine.action
        def light(self) -> None:
            self.lit = True

        def read_state(self):
            return self.lit

    suite = engine.Suite(
        draw=lambda dice, split: [engine.Case("Light it.", state=True)], environment=lambda case: Lamp()
    )
    model = Script(reply(call("light")), RuntimeError("down"), answer())
    runs = [
        engine.infer(task=suite, backbone_model=lambda: model, output_answer_file=tmp_path, local=True)
        for _ in range(2)
    ]
    assert [run.records[0].solved for run in runs] == [None, None] and "lost their memory" in runs[1].records[0].error


def test_a_ledger_holds_no_call_twice_and_each_that_it_may_lack_is_in_doubt(tmp_path):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([ledger.__name__, "engine.api", "pyarrow.parquet", "pandas", "pytest"])
    kills = lacking = 0
    for seed in range(20):
        dice, folder = random.Random(seed), tmp_path / str(seed)
        folder.mkdir()
        (folder / "ledger").touch()
        method = dice.choice(["CoT@2", "DFS_woFilter_w2", "DFS_woFilter_w3"])
        rounds = [[(dice.randrange(5, 40), dice.random() < 0.6) for _ in range(dice.randint(1, 2))] for _ in range(4)]
        for writers in [*rounds, [(None, True)]]:
            children = [
                processes.Process(target=ledger.attempt, args=(folder, method, seed, *each)) for each in writers
            ]
            for child in children:
                child.start()
            for child in children:
                child.join()
                assert child.exitcode in (0, 9)
                kills += child.exitcode == 9
        paid, made, doubted = (folder / "ledger").read_text().split(), set(), set()
        for number in range(len(ledger.QUERIES)):
            tree = find_runs(str(folder / "run"))[0].trajectory(str(number)).rows(None)
            made |= {json.loads(entry.arguments)["to"] for entry in tree if entry.name == "pay"}
            record = json.loads((folder / f"run/records/{number}.json").read_text())
            doubted |= {each["arguments"]["to"] for each in record["in_doubt"]}
        assert len(paid) == len(set(paid)) and set(paid) <= made and made - set(paid) <= doubted, seed
        lacking += len(made - set(paid))
    assert kills > 20 and lacking > 5
