"""`toolgrove retriever`: index tools, search them, measure the search, serve it, or train its encoder."""

import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.cli.flags import Arguments, add_command, add_flag, require_flags, settings_from
from engine.cli.output import while_read
from engine.cli.serve import add_address, address_from, serve_on_ray
from engine.cli.tables import print_comparison
from engine.core.errors import InputError
from engine.core.folder import Folder
from engine.core.job_folder import JobFolder, claimed
from engine.core.options import Device, PathText, RaySettings, Texts, described
from engine.core.terminal import note
from engine.inference.plan import Settings
from engine.inference.sources import named_bindings, plan_tools
from engine.models.checkpoint import fingerprint, placed
from engine.retrieval.documents import Document
from engine.retrieval.lookup import Corpus, Lookup, ToolNames
from engine.retrieval.settings import DEFAULT_MODEL, IndexSettings, RetrieverTraining, plan_retriever
from engine.toolbench.corpus import CORPUS_FILE, Labelled, read_labelled, training_files
from engine.toolbench.queries import read_queries
from engine.tools.settings import SourceSettings

if TYPE_CHECKING:
    from engine.retrieval.index import Index


class _Indexing(RaySettings, SourceSettings, IndexSettings):
    corpus: Texts = described(
        "corpus.tsv, a tool directory, query files or a tool source", [], aliases=["corpus_tsv_path"]
    )
    retrieval_model_path: PathText | None = described(f"the encoder (default: {DEFAULT_MODEL})", aliases=["model"])
    device: Device = described("auto takes a GPU if there is one", "auto")


class _Searching(_Indexing):
    question: str | None = described("the same as QUESTION", aliases=["query"])
    queries: PathText | None = described("queries, as JSON or JSON Lines", aliases=["input_query_file"])
    top_k: int = described("hits for each query", 5, ge=1, lt=10**9, aliases=["retrieved_api_nums"])
    excluded_tools: Texts = described("tools to leave out: tool or Category/tool", [])


class _Measuring(_Indexing):
    queries: Texts = described("query files, their folder, or a training folder", [], aliases=["data_path"])
    top_k: int = described("the depth of recall and complete", 5, ge=1, lt=10**9)


class _Serving(_Indexing):
    num_replicas: int = described("copies of the retriever", 1, ge=1, le=4096)


def register(commands: Any) -> None:
    parser = commands.add_parser("retriever", help="find the APIs for a question: index, search, eval, train, serve")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    add = partial(add_command, actions, config=False, json=False)
    names = _Indexing.model_fields.keys() - {"ranking", "reranker"}
    add("index", "embed a corpus through Ray Data, and save its index", _index, _Indexing, names)
    search = add(
        "search", "print the best APIs for each query, as JSON Lines", _search, _Searching, usage="[QUESTION] "
    )
    search.add_argument("typed", nargs="?", metavar="QUESTION", help="a question, in place of --queries")
    add("eval", "measure the retriever beside plain BM25", _evaluate, _Measuring, json=True)
    names = _Serving.model_fields.keys() - {"local"}
    add_address(add("serve", "answer POST /retrieve from a Ray Serve deployment", _serve, _Serving, names), 8001)
    _register_training(actions)


def _documents(settings: _Indexing, fallback: Sequence[str] = ()) -> list[Document]:
    """`fallback` is the corpus if the flags name none."""
    from engine.retrieval.documents import read_corpus

    given = {name: values for name in ("corpus", *SourceSettings.model_fields) if (values := getattr(settings, name))}
    if not (given or fallback):
        raise InputError("--corpus is needed: the APIs to search")
    # Whatever a tool's file prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        plan = plan_tools(Settings.load(given or {"corpus": list(fallback)}))
        return read_corpus(plan.settings.corpus, named_bindings(plan), note)


def _open_index(settings: _Indexing, documents: Sequence[Document], *, on_ray: bool = False) -> "Index":
    """New documents are embedded through Ray Data with `on_ray` or a Ray address, unless `--local` is given."""
    corpus = Corpus(documents, plan_retriever(settings, settings.device), settings.index_dir)
    if settings.local or not (on_ray or settings.ray_address):
        return corpus.index()
    from engine.cluster.retriever import embed_on_ray

    return corpus.index(partial(embed_on_ray, options=corpus.options, address=settings.ray_address))


def _index(arguments: Arguments) -> int:
    settings = settings_from(arguments, _Indexing)
    index = _open_index(settings, _documents(settings), on_ray=True)
    if not index.path:
        raise InputError("the index could not be saved; choose another --index_dir")
    counts = {"apis": len(index.documents), "embedded": index.fresh, "index": index.path}
    print(json.dumps(counts | {"model": index.options.model, "document_text": index.options.style}))
    return 0


def _search(arguments: Arguments) -> int:
    questions, settings = _questions(arguments), settings_from(arguments, _Searching)
    documents = _documents(settings, [arguments.queries] if arguments.queries else [])
    ToolNames(documents).places(settings.excluded_tools)
    searcher = _open_index(settings, documents).searcher()
    lookups = [Lookup(text, settings.top_k, tuple(settings.excluded_tools)) for _, text in questions]
    with while_read():
        for (query_id, _), hits in zip(questions, searcher.stream(lookups), strict=True):
            print(json.dumps({"query_id": query_id, "hits": [hit.row() for hit in hits]}), flush=True)
    return 0


def _questions(arguments: Arguments) -> list[tuple[int | str, str]]:
    """An id that reads as a whole number is printed as one, as ToolBench's files hold it."""
    given = [value for value in (arguments.typed, arguments.question, arguments.queries) if value is not None]
    # A list of sources takes the question that follows it for one more.
    if not given and len(arguments.corpus or ()) > 1 and not os.path.exists(arguments.corpus[-1]):
        given.append(arguments.corpus.pop())
    if len(given) != 1:
        raise InputError("give one question, as --question TEXT, or a file of them as --queries FILE")
    if arguments.queries is None:
        if not given[0].strip():
            raise InputError("the question is blank")
        return [(0, given[0])]
    queries = [(query.query_id, query.query) for query in read_queries(arguments.queries)]
    return [(int(key) if key.isdecimal() and str(int(key)) == key else key, text) for key, text in queries]


def _evaluate(arguments: Arguments) -> int:
    from engine.retrieval.lexical import plain_bm25
    from engine.retrieval.metrics import VERSION, compare_subsets

    queries, settings = _labelled(arguments.queries or []), settings_from(arguments, _Measuring)
    documents = _documents(settings, settings.queries)
    known = {document.label for document in documents}
    if absent := {label for query in queries for label in query.relevant} - known:
        note(f"{len(absent)} relevant API(s) are not in the corpus, and count as missed; one is {min(absent)}")
    index = _open_index(settings, documents)
    searcher, depth = index.searcher(), max(settings.top_k, 5)
    lookups = [Lookup(query.question, depth) for query in queries]
    found = [[hit.document for hit in hits] for hits in searcher.stream(lookups)]
    rankings = {"retriever": found, "bm25": plain_bm25(documents, [query.question for query in queries], depth)}
    subsets = compare_subsets(queries, rankings, settings.top_k)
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
    from engine.retrieval.examples import read_folder
    from engine.retrieval.metrics import ALL

    if len(paths) == 1 and Path(paths[0], CORPUS_FILE).is_file():
        return read_folder(paths[0], ["test"], lambda text: None)[1][0]
    files = [f for p in map(Path, paths) for f in (sorted(p.glob("[!.]*.json*")) if p.is_dir() else [p])]
    if not (files := list(dict.fromkeys(files))):
        raise InputError("--queries needs query files with `relevant APIs`, or a folder that holds some")
    stems = Counter([ALL, *(file.stem for file in files)])
    return [q for file in files for q in read_labelled(str(file), file.stem if stems[file.stem] == 1 else str(file))]


def _serve(arguments: Arguments) -> int:
    from engine.cluster.retriever import served_retriever

    http, settings = address_from(arguments), settings_from(arguments, _Serving)
    build = partial(_open_index, settings, _documents(settings), on_ray=True)
    return serve_on_ray(
        served_retriever(build, address=settings.ray_address, http=http, replicas=settings.num_replicas)
    )


def _register_training(actions: Any) -> None:
    prepare = add_command(actions, "prepare", "turn query files into ToolBench's training folder", _prepare, json=False)
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "FILE"}
    add_flag(prepare, "queries", "queries with api_list and `relevant APIs`", aliases=["query_file"], **many)
    add_flag(prepare, "index_file", "the ids of the test queries", **many)
    add_flag(prepare, "output", "where the files go", aliases=["output_dir"], metavar="FOLDER")
    add_flag(prepare, "dataset_name", "accepted, and unused as in ToolBench", metavar="TEXT")
    add_command(actions, "train", "fine-tune an encoder on Ray Train", _train, RetrieverTraining, config=False)


def _prepare(arguments: Arguments) -> int:
    require_flags(arguments, "queries", "index_file", "output")
    files, counts = training_files(arguments.queries, arguments.index_file)
    with claimed(folder := Folder(arguments.output)):
        for name, text in files.items():
            folder.write(name, text.encode())
    if counts["unlisted"]:
        note(f"{counts['unlisted']} relevant API(s) are missing from their query's api_list, and give no pair")
    print(json.dumps(counts))
    return 0


def _train(arguments: Arguments) -> int:
    from engine.retrieval.examples import read_data

    if not (arguments.data_path and arguments.output_path):
        raise InputError("--data and --output are needed")
    recipe = settings_from(arguments, RetrieverTraining)
    data = read_data(recipe, note)
    recipe = recipe.model_copy(update={"model_name": placed(recipe.model_name)})
    fingerprint(recipe.model_name)
    output = JobFolder(recipe.output_path, "--output")
    if output.entries():
        raise InputError(f"{output.name}: the folder is not empty; choose another --output")
    # Saving a model imports DeepSpeed where that is installed, which logs to stdout.
    with output.claimed(), output.writing() as folder, redirect_stdout(sys.stderr):
        if recipe.local:
            from engine.retrieval.training import Rank, Training

            report = Training(recipe, data, Rank(), note).run(folder)
        else:
            from engine.cluster.training import train_retriever_on_ray

            report = train_retriever_on_ray(recipe, data, folder, recipe.ray_address, note)
    assert report
    start, *trained = (epoch["validation_ndcg@5"] for epoch in report["epochs"])
    if max(trained) <= start:
        note("no epoch beat the starting model on the validation queries")
    if arguments.json:
        print(json.dumps(report))
    else:
        print_comparison(f"{output.name} holds epoch {report['best_epoch']}; cosine alone", report["subsets"])
    return 0
