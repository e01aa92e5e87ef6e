"""NDCG@5 of the default ranking beside BM25 and the cosine alone, on other people's queries, for each encoder."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.measuring import report
from benchmarks.retrieval_sets import QuerySet, bfcl, toolbench, toolbench_files, toole
from benchmarks.workload import add_data_flag
from engine.core.terminal import note
from engine.retrieval.index import build_index
from engine.retrieval.lexical import plain_bm25
from engine.retrieval.lookup import Lookup
from engine.retrieval.metrics import estimate, ndcg
from engine.retrieval.settings import DEFAULT_MODEL, SMALL_MODEL, IndexSettings, RetrieverPlan, plan_retriever
from engine.tasks.bfcl.source import Copy

TOP = 5


def rows(queries: QuerySet, options: RetrieverPlan, *, development: bool) -> Iterator[dict]:
    """`gain` is the default less the better of the other two, with a paired 95% interval."""
    asked = queries.development if development else queries.held_out
    index = build_index(queries.documents, options, None, note)
    rankings = {"bm25": plain_bm25(queries.documents, [query.question for query in asked], TOP)}
    for name, plan in (("dense", replace(options, ranking="dense")), ("default", options)):
        found = replace(index, options=plan).searcher().stream([Lookup(query.question, TOP) for query in asked])
        rankings[name] = [[hit.document for hit in hits] for hits in found]
    for subset in dict.fromkeys(query.subset for query in asked):
        own = [at for at, query in enumerate(asked) if query.subset == subset]
        scores = {
            name: np.array([ndcg([document.label for document in found[at]], asked[at].relevant, TOP) for at in own])
            for name, found in rankings.items()
        }
        means = {name: round(100 * fmean(values), 1) for name, values in scores.items()}
        gain = estimate(scores["default"] - max(scores["bm25"], scores["dense"], key=fmean))
        yield {"set": subset, "apis": len(queries.documents), "queries": len(own), **means, "gain": gain}


def print_table(encoder: str, table: list[dict]) -> None:
    print(f"\n{encoder}\n{'set':18}{'APIs':>6}{'queries':>9}{'BM25':>7}{'dense':>7}{'default':>9}{'gain':>7}")
    for row in table:
        line = "{set:18}{apis:6}{queries:9}{bm25:7}{dense:7}{default:9}".format(**row)
        print(line + "{value:+7.1f} ({low} to {high})".format(**row["gain"]))
    bm25, dense, default = (fmean(row[name] for row in table) for name in ("bm25", "dense", "default"))
    print(f"{'mean':33}{bm25:7.1f}{dense:7.1f}{default:9.1f}{fmean(row['gain']['value'] for row in table):+7.1f}")


def write_split(files: list[Path], folder: Path) -> dict:
    """G1_tool is the test set. A query that lists any of its tools, needed or not, is kept out of training."""
    subsets = {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in files}
    test = subsets.pop("G1_tool")
    held = {api["tool_name"] for query in test for api in query["api_list"]}
    others = [query for queries in subsets.values() for query in queries]
    train = [query for query in others if held.isdisjoint(api["tool_name"] for api in query["api_list"])]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "queries.json").write_text(json.dumps(train + test))
    (folder / "test_ids.json").write_text(json.dumps({query["query_id"]: 0 for query in test}))
    return {"train": len(train), "test": len(test)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flag(parser)
    parser.add_argument("--bfcl", metavar="PATH", help="a copy of BFCL, such as the wheel of bfcl-eval")
    parser.add_argument("--toole", type=Path, metavar="FOLDER", help="ToolE's files (default: data/retrieval/toole)")
    parser.add_argument("--sets", nargs="+", choices=("toolbench", "bfcl", "toole"), help="(default: all)")
    parser.add_argument("--encoders", nargs="+", default=[DEFAULT_MODEL, SMALL_MODEL], metavar="MODEL")
    parser.add_argument("--query_writer", metavar="MODEL", help="as in `toolgrove retriever index`")
    parser.add_argument("--development", action="store_true", help="measure the halves that the ranking is fitted on")
    parser.add_argument("--split", type=Path, metavar="FOLDER", help="only write the queries for a training run")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.split:
        report(write_split(toolbench_files(arguments.data), arguments.split), arguments.json)
        return
    readers = {
        "toolbench": lambda: [toolbench(arguments.data)],
        "bfcl": lambda: bfcl(Copy(arguments.bfcl or parser.error("give --bfcl, or leave bfcl out of --sets"))),
        "toole": lambda: [toole(arguments.toole or arguments.data / "data/retrieval/toole")],
    }
    sets = [each for name in arguments.sets or readers for each in readers[name]()]
    tables = {}
    for encoder in arguments.encoders:
        options = plan_retriever(IndexSettings(retrieval_model_path=encoder, query_writer=arguments.query_writer))
        tables[encoder] = [row for each in sets for row in rows(each, options, development=arguments.development)]
        if not arguments.json:
            print_table(encoder, tables[encoder])
    if arguments.json:
        print(json.dumps(tables))


if __name__ == "__main__":
    main()
