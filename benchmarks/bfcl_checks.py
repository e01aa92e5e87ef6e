"""Check Toolgrove's BFCL against the official one. docs/bfcl.md has the method and the results.

    python -m venv official && official/bin/pip install bfcl-eval==2026.3.23 soundfile
    python benchmarks/bfcl_checks.py official/bin/python DATA faults
    python benchmarks/bfcl_checks.py official/bin/python DATA references FOLDER
    python benchmarks/bfcl_checks.py official/bin/python DATA runs FOLDER [FOLDER ...]

`faults` compares verdicts on the reference answers with seeded faults, and `runs` on the results of `evaluate bfcl`.
`references` plays the multi-turn solutions through the engine. The exit code is 1 if anything differs.
"""

import sys
from pathlib import Path

# In place of this file's folder, where engine.py would hide the package.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import argparse
import json
import random
import subprocess
from functools import partial

import pydantic_core
from transformers import AutoTokenizer

import engine
from benchmarks.bfcl_replies import Solver, faulty, reference, reference_turns
from engine.core.tools import FINISH, Effect, unwrapped
from engine.inference.reading import find_runs
from engine.tasks.bfcl.scorers import calls_in, judged_calls, multi_turn_fault, single_turn_fault
from engine.tasks.bfcl.suites import CATEGORIES, MULTI_TURN

MODEL = "ibm-granite/granite-4.0-350m"
FAULTS = {"simple_java": 60, "simple_javascript": 60, **dict.fromkeys(MULTI_TURN, 3)}


def spelt(calls: list) -> str:
    return "\n".join(f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls)


def official(python: str, asked: list[dict]) -> list[dict]:
    lines, script = "".join(json.dumps(each) + "\n" for each in asked), Path(__file__).with_name("bfcl_official.py")
    done = subprocess.run([python, "-P", script], input=lines, stdout=subprocess.PIPE, text=True, check=True)
    return list(map(json.loads, done.stdout.splitlines()))


def compare(python: str, asked: list[dict]) -> int:
    """Each of `asked` has our verdict as `ours`. Returns how many differ."""
    pairs = list(zip(asked, official(python, asked), strict=True))
    differing = [(ours, theirs) for ours, theirs in pairs if ours["ours"] != theirs["valid"]]
    for group in dict.fromkeys((each["category"], each["kind"]) for each in asked):
        own = [(ours, theirs) for ours, theirs in pairs if (ours["category"], ours["kind"]) == group]
        right, crashes = (sum(bool(theirs[key]) for _, theirs in own) for key in ("valid", "crash"))
        prompts = [ours["prompt"] == theirs["prompt"] for ours, theirs in own if theirs["prompt"]]
        print(
            f"{', '.join(group)}: {len(own)} replies, {right} officially right, {crashes} crash the official checker, "
            f"{sum(pair in differing for pair in own)} differ" + f", {sum(prompts)} equal prompts" * bool(prompts)
        )
    for ours, theirs in differing:
        print(f"{ours['id']}, {ours['kind']}: officially {theirs['valid']}: {str(ours['replies'])[:600]!r}")
    return len(differing)


def faults(python: str, data: str) -> int:
    asked = []
    for category in CATEGORIES:
        suite = engine.bfcl_suite(data, category)
        for case in suite.cases():
            dice, names = random.Random(case.id), [tool.name for tool in case.tools]
            for number in range(1 + FAULTS.get(category, 8)):
                if category in MULTI_TURN:
                    turns, turn = reference_turns(suite, case), dice.randrange(1 + len(case.turns))
                    turns[turn] = faulty(turns[turn], names, dice) if number else turns[turn]
                    fault = multi_turn_fault(suite.scorer.sources, case.setup, turns)
                    replies = [[spelt([call]) for call in calls] for calls in turns]
                else:
                    calls = faulty(reference(case, dice), names, dice) if number else reference(case, dice)
                    fault, replies = single_turn_fault(case.setup, calls), spelt(calls)
                kind = "with a fault" if number else "reference"
                asked.append({"category": category, "kind": kind, "id": case.id, "replies": replies, "ours": not fault})
    return compare(python, asked)


def runs(python: str, folders: list[str]) -> int:
    """A run with `--logprobs` has its raw text too, and the official checker then reads that in its own way."""
    asked, tokenizer = [], AutoTokenizer.from_pretrained(MODEL)
    for place in (Path(folder, name) for folder in folders for name in CATEGORIES if Path(folder, name).exists()):
        (run,) = find_runs(str(place))
        for tree in map(run.trajectory, run.files):
            about = {"category": place.name, "id": tree.query_id, "ours": tree.solved}
            if place.name in MULTI_TURN:
                replies = [[spelt(calls_in([node])) for node in turn] for turn in tree.turns()]
            else:
                replies = spelt(judged_calls(tree))
            asked.append(about | {"kind": place.parent.name, "replies": replies})
            if tokens := place.name not in MULTI_TURN and tree.nodes[1].tokens:
                texts = {"replies": tokenizer.decode(tokens.reply), "prompt": tokenizer.decode(tokens.prompt)}
                asked.append(about | {"kind": f"{place.parent.name} as raw text"} | texts)
    return compare(python, asked)


def references(python: str, data: str, folder: str) -> int:
    """The scorer repeats the calls, so this also checks what the search's own copy of the tools gave and held."""
    unequal = 0
    for name, method in (("plain", "CoT@1"), ("detour", "DFS_woFilter_w2")):
        for category in MULTI_TURN:
            suite, model = engine.bfcl_suite(data, category), partial(Solver, data, category, name == "detour")
            given = {"method": method, "protocol": "own", "local": True, "disable_tqdm": True}
            run = engine.infer(
                task=suite, backbone_model=model, output_answer_file=f"{folder}/{name}/{category}", **given
            )
            undone, strayed, early = 0, [], []
            for case in suite.cases():
                tree, world = run.trajectory(case.id), suite.environment(case)
                made = [pair for node in tree.main_path() for pair in node.calls if pair[0].name != FINISH]
                early += [f"{case.id}: {call.name}" for call, result in made if result.code.refused]
                made = [(call, result) for call, result in made if not result.code.refused]
                same = [unwrapped(result.text) == world.call(call.name, call.values()) for call, result in made]
                strayed += [] if all(same) and tree.state == as_json(world.read_state()) else [case.id]
                left = set(tree.nodes) - set(tree.main_path())
                undone += any(result.effect == Effect.WRITE for node in left for result in node.results)
            failed = [record.query_id for record in run.records if not record.solved]
            print(f"{category}, {name}: {run.summary['solved']} of {len(run.records)} solved, {undone} undo a write")
            print(f"  failed: {failed or 'none'}; results or state unlike a straight run: {strayed or 'none'}")
            print(f"  called before it is offered: {early or 'none'}")
            unequal += len(failed) + len(strayed)
    return unequal + runs(python, [f"{folder}/plain", f"{folder}/detour"])


def as_json(value: object) -> object:
    return json.loads(pydantic_core.to_json(value, fallback=repr))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="of an environment that has bfcl-eval")
    parser.add_argument("data", help="as for `toolgrove evaluate bfcl`")
    parser.add_argument("check", choices=("faults", "references", "runs"))
    parser.add_argument("folders", nargs="*")
    given = parser.parse_args()
    checks = {
        "faults": lambda: faults(given.python, given.data),
        "references": lambda: references(given.python, given.data, *given.folders),
        "runs": lambda: runs(given.python, given.folders),
    }
    sys.exit(bool(checks[given.check]()))
