"""Other people's retrieval sets. Each has a development half, which the ranking was fitted on, and a held-out half."""

import csv
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from engine.core.tools import Binding, ToolSpec, derive_seed
from engine.retrieval.documents import Document, read_corpus
from engine.tasks.bfcl.source import Copy
from engine.tasks.bfcl.suites import LIVE, NON_LIVE
from engine.tasks.bfcl.world import CLASSES
from engine.toolbench.corpus import Labelled, read_labelled

HALF = 250


@dataclass(frozen=True)
class QuerySet:
    """A query's `subset` names its row in the table."""

    documents: list[Document]
    development: list[Labelled]
    held_out: list[Labelled]


def toolbench_files(data: Path) -> list[Path]:
    return sorted((data / "data/stabletoolbench/queries").glob("*.json"))


def toolbench(data: Path) -> QuerySet:
    files = toolbench_files(data)
    queries = [query for file in files for query in read_labelled(str(file), file.stem)]
    held = ("G1_tool", "G3_instruction")
    documents = read_corpus(list(map(str, files)), (), lambda text: None)
    return QuerySet(documents, [q for q in queries if q.subset not in held], [q for q in queries if q.subset in held])


def toole(folder: Path) -> QuerySet:
    """`folder` has MetaTool's `plugin_des.json`, and its `all_clean_data.csv` or some of the rows."""
    tools = json.loads((folder / "plugin_des.json").read_text(encoding="utf-8"))
    with (folder / "all_clean_data.csv").open(encoding="utf-8", newline="") as stream:
        asked = [(row["Query"], [row["Tool"]]) for row in csv.DictReader(stream)]
    return _halved("toole", [{"name": name, "description": about} for name, about in tools.items()], asked)


def bfcl(copy: Copy) -> Iterator[QuerySet]:
    """The questions of a group of categories, over all the functions that the group offers."""
    for name, categories in (("bfcl_non_live", NON_LIVE), ("bfcl_live", LIVE)):
        cases = [case for category in categories for case in _cases(copy, category)]
        asked = [(_said(case["question"][0]), [name for call in calls for name in call]) for case, calls in cases]
        yield _halved(name, [function for case, _ in cases for function in case["function"]], asked)
    functions = [each for stem in CLASSES.values() for each in copy.records(f"data/multi_turn_func_doc/{stem}.json")]
    turns = (
        turn for case, truth in _cases(copy, "multi_turn_base") for turn in zip(case["question"], truth, strict=True)
    )
    asked = [(_said(messages), [call.partition("(")[0] for call in calls]) for messages, calls in turns]
    yield _halved("bfcl_multi_turn", functions, asked)


def _cases(copy: Copy, category: str) -> list[tuple[dict, list]]:
    name = f"BFCL_v4_{category}.json"
    answers = zip(copy.records(f"data/{name}"), copy.records(f"data/possible_answer/{name}"), strict=True)
    return [(case, answer["ground_truth"]) for case, answer in answers]


def _said(messages: list[dict]) -> str:
    return " ".join(message["content"] for message in messages if message["role"] == "user")


def _halved(name: str, functions: list[dict], asked: Iterable[tuple[str, list[str]]]) -> QuerySet:
    """A hash of each question orders them, and they go to the halves by turns. Of like names, the first is used."""
    specs = {f["name"]: ToolSpec(f["name"], f["description"], f.get("parameters", {})) for f in reversed(functions)}
    documents = read_corpus([], [Binding(spec, "python", (spec.name,)) for spec in specs.values()], lambda text: None)
    needs = {question.strip(): frozenset((each, each) for each in names) for question, names in asked if names}
    queries = [Labelled(name, "", question, needs[question]) for question in sorted(needs, key=derive_seed) if question]
    return QuerySet(documents, queries[0::2][:HALF], queries[1::2][:HALF])
