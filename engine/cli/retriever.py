"""`toolgrove retriever`: index tools, search them, measure the search, or serve it."""

import argparse
import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.cli import retriever_training
from engine.cli.listening import wait_at
from engine.cli.output import while_read
from engine.cli.retriever_flags import add_flag, add_index_flags, open_index, positive, read_documents
from engine.cli.retriever_table import print_comparison
from engine.core.errors import InputError
from engine.core.terminal import note
from engine.toolbench.corpus import CORPUS_FILE
from engine.toolbench.queries import read_queries
from engine.toolbench.relevance import Labelled, read_labelled
from engine.web.options import TOKEN_VARIABLE, Address


def register(commands: Any) -> None:
    parser = commands.add_parser("retriever", help="find the APIs for a question: index, search, eval, train, serve")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    index = actions.add_parser("index", help="embed a corpus through Ray Data, and save its index")
    add_index_flags(index, searches=False)
    index.set_defaults(run=_index)

    search = actions.add_parser("search", help="print the best APIs for each query, as JSON Lines")
    search.add_argument("typed", nargs="?", metavar="QUESTION", help="a question, in place of --queries")
    add_flag(search, "question", "query", metavar="TEXT", help="the same as QUESTION")
    add_flag(search, "queries", "input_query_file", metavar="FILE", help="queries, as JSON or JSON Lines")
    add_flag(search, "top_k", "retrieved_api_nums", type=positive, default=5, help="hits for each query (default: 5)")
    add_flag(search, "excluded_tools", many=True, metavar="TOOL", help="tools to leave out: tool or Category/tool")
    add_index_flags(search)
    search.set_defaults(run=_search)

    evaluate = actions.add_parser("eval", help="measure the retriever beside plain BM25")
    about = "query files with `relevant APIs`, each a subset; or a folder of them; or a training folder"
    add_flag(evaluate, "queries", "data_path", many=True, metavar="FILE", help=about)
    add_flag(evaluate, "top_k", type=positive, default=5, help="the depth of recall and complete (default: 5)")
    add_flag(evaluate, "json", action="store_true", help="print the figures as JSON")
    add_index_flags(evaluate)
    evaluate.set_defaults(run=_evaluate)

    serve = actions.add_parser("serve", help="answer POST /retrieve from a Ray Serve deployment")
    add_flag(serve, "host", default="127.0.0.1", help="any address but loopback needs a token (default: 127.0.0.1)")
    add_flag(serve, "token", help=f"the bearer token that requests need (default: ${TOKEN_VARIABLE})")
    add_flag(serve, "port", type=int, default=8001, metavar="N", help="0 takes a free one (default: 8001)")
    add_flag(serve, "num_replicas", type=positive, default=1, help="(default: 1)")
    add_index_flags(serve, local=False)
    serve.set_defaults(run=_serve)

    retriever_training.add_commands(actions)


def _index(arguments: argparse.Namespace) -> int:
    index = open_index(arguments, read_documents(arguments), on_ray=True)
    if not index.path:
        raise InputError("the index could not be saved; choose another --index_dir")
    counts = {"apis": len(index.documents), "embedded": index.fresh, "index": index.path}
    print(json.dumps(counts | {"model": index.options.model, "document_text": index.options.style}))
    return 0


def _search(arguments: argparse.Namespace) -> int:
    from engine.retrieval.lookup import Lookup, ToolNames

    questions = _questions(arguments)
    documents = read_documents(arguments, [arguments.queries] if arguments.queries else [])
    ToolNames(documents).places(arguments.excluded_tools)
    searcher = open_index(arguments, documents).searcher()
    lookups = [Lookup(text, arguments.top_k, tuple(arguments.excluded_tools)) for _, text in questions]
    with while_read():
        for (query_id, _), hits in zip(questions, searcher.stream(lookups), strict=True):
            print(json.dumps({"query_id": query_id, "hits": [hit.row() for hit in hits]}), flush=True)
    return 0


def _questions(arguments: argparse.Namespace) -> list[tuple[int | str, str]]:
    """An id that reads as a whole number is printed as one, as ToolBench's files hold it."""
    given = [value for value in (arguments.typed, arguments.question, arguments.queries) if value is not None]
    # A list of sources takes the question that follows it for one more.
    if not given and len(arguments.corpus) > 1 and not os.path.exists(arguments.corpus[-1]):
        given.append(arguments.corpus.pop())
    if len(given) != 1:
        raise InputError("give one question, as --question TEXT, or a file of them as --queries FILE")
    if arguments.queries is None:
        if not given[0].strip():
            raise InputError("the question is blank")
        return [(0, given[0])]
    queries = [(query.query_id, query.query) for query in read_queries(arguments.queries)]
    return [(int(key) if key.isdecimal() and str(int(key)) == key else key, text) for key, text in queries]


def _evaluate(arguments: argparse.Namespace) -> int:
    from engine.retrieval.comparison import VERSION, compare_subsets
    from engine.retrieval.lexical import plain_bm25
    from engine.retrieval.lookup import Lookup

    queries = _labelled(arguments.queries)
    documents = read_documents(arguments, arguments.queries)
    known = {document.label for document in documents}
    if absent := {label for query in queries for label in query.relevant} - known:
        note(f"{len(absent)} relevant API(s) are not in the corpus, and count as missed; one is {min(absent)}")
    index = open_index(arguments, documents)
    searcher, depth = index.searcher(), max(arguments.top_k, 5)
    lookups = [Lookup(query.question, depth) for query in queries]
    found = [[hit.document for hit in hits] for hits in searcher.stream(lookups)]
    rankings = {"retriever": found, "bm25": plain_bm25(documents, [query.question for query in queries], depth)}
    subsets = compare_subsets(queries, rankings, arguments.top_k)
    options = index.options
    about = {"model": options.model, "document_text": options.style, "ranking": options.ranking}
    report = {"toolgrove_retriever_eval": VERSION, "apis": len(documents), **about, "reranker": options.reranker}
    if arguments.json:
        print(json.dumps(report | {"subsets": subsets}))
    else:
        print_comparison(f"{len(documents):,} APIs; {', '.join(about.values())}", subsets)
    return 0


def _labelled(paths: list[str]) -> list[Labelled]:
    """A subset is named after its file, or by the whole path where that would be unclear."""
    from engine.retrieval.comparison import ALL
    from engine.retrieval.examples import read_folder

    if len(paths) == 1 and Path(paths[0], CORPUS_FILE).is_file():
        return read_folder(paths[0], ["test"], lambda text: None)[1][0]
    files = [f for p in map(Path, paths) for f in (sorted(p.glob("[!.]*.json*")) if p.is_dir() else [p])]
    if not (files := list(dict.fromkeys(files))):
        raise InputError("--queries needs query files with `relevant APIs`, or a folder that holds some")
    stems = Counter([ALL, *(file.stem for file in files)])
    return [q for file in files for q in read_labelled(str(file), file.stem if stems[file.stem] == 1 else str(file))]


def _serve(arguments: argparse.Namespace) -> int:
    from engine.distributed.retriever import served

    http = Address.load(vars(arguments))
    documents = read_documents(arguments)
    service = served(
        lambda: open_index(arguments, documents, on_ray=True),
        address=arguments.ray_address,
        http=http,
        replicas=arguments.num_replicas,
    )
    with suppress(KeyboardInterrupt), service as url:
        wait_at(url)
    return 0
