"""The retriever's speed beside a bare encoding, and approximate search's recall."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

from benchmarks.measuring import report
from benchmarks.retrieval_sets import toolbench_files
from benchmarks.workload import add_data_flag
from engine.core.terminal import note
from engine.retrieval.documents import Document, read_corpus
from engine.retrieval.index import Index, VectorIndex, build_index, load_encoder
from engine.retrieval.lookup import Lookup
from engine.retrieval.settings import IndexSettings, plan_retriever
from engine.toolbench.queries import read_queries

APIS = 16_464
QUERIES = 120


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def grown(vectors: np.ndarray, count: int) -> np.ndarray:
    """Real vectors over and over, each copy moved by noise of half its length."""
    noise = np.random.default_rng(0).standard_normal((count, vectors.shape[1]), np.float32)
    return unit(vectors[np.arange(count) % len(vectors)] + 0.5 * unit(noise))


def latency(real: Index, questions: list[str]) -> dict:
    """The real APIs are repeated under new tool names, so a word is as common as it is in real text."""
    documents = []
    for place in range(APIS):
        copy, original = divmod(place, len(real.documents))
        raw = real.documents[original].raw
        documents.append(Document.parse(raw | {"tool_name": f"{raw['tool_name']} {copy}"}, "a copy"))
    model = load_encoder(real.options).model
    started = time.perf_counter()
    searcher = Index(documents, grown(real.vectors, APIS), real.options).searcher()
    start = time.perf_counter() - started
    bare, whole = [], []
    for at in range(0, len(questions), 20):
        bare += (seconds(partial(model.encode, question)) for question in questions[at : at + 20])
        whole += (seconds(partial(searcher.search, [Lookup(question)])) for question in questions[at : at + 20])
    return {
        "apis": APIS,
        "start_seconds": round(start, 1),
        "bare_encoding_ms": round(1e3 * median(bare), 2),
        "query_ms": round(1e3 * median(whole), 2),
        "ratio": round(median(whole) / median(bare), 2),
    }


def approximation(vectors: np.ndarray, queries: np.ndarray) -> dict:
    started = time.perf_counter()
    chosen = VectorIndex(vectors)
    build = time.perf_counter() - started
    exact = VectorIndex(vectors, exact=True)
    pairs = zip(chosen.nearest(queries, 5), exact.nearest(queries, 5), strict=True)
    kept = np.mean([len(np.intersect1d(*pair)) / 5 for pair in pairs])
    times = [median(seconds(partial(i.nearest, query[None], 5)) for query in queries[:40]) for i in (exact, chosen)]
    return {
        "vectors": len(vectors),
        "approximate": not chosen.exact,
        "build_seconds": round(build, 1),
        "top_5_kept": round(float(kept), 4),
        "speed_up": round(times[0] / times[1], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flag(parser)
    parser.add_argument("--encoder", metavar="MODEL")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    files = toolbench_files(arguments.data)
    options = plan_retriever(IndexSettings(retrieval_model_path=arguments.encoder), "cpu")
    real = build_index(read_corpus(list(map(str, files)), (), note), options, None, note)
    every = [query.query for file in files for query in read_queries(str(file))]
    questions = every[:: len(every) // QUERIES]
    results = {"latency": latency(real, questions)}
    results["like_real"] = approximation(
        grown(real.vectors, 10 * APIS), load_encoder(real.options).questions(questions)
    )
    random = unit(np.random.default_rng(0).standard_normal((10 * APIS + QUERIES, real.vectors.shape[1]), np.float32))
    results["uniform"] = approximation(random[QUERIES:], random[:QUERIES])
    report(results, arguments.json)


if __name__ == "__main__":
    main()
