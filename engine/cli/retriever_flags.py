"""The flags that the retriever's commands share, and the corpus and index that they name."""

import argparse
import os
import sys
import typing
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

from engine.cli import flags
from engine.core.errors import InputError
from engine.core.terminal import note
from engine.retrieval.options import DEFAULT_MODEL, Ranking, Style, resolve_options
from engine.runs.plan import plan_tools
from engine.runs.settings import load_settings
from engine.runs.sources import list_sources, named_bindings

if TYPE_CHECKING:
    from engine.retrieval.documents import Document
    from engine.retrieval.index import Index

_TOOL_SOURCES = {
    "tools": "Python tools: file.py, file.py:name or module:name",
    "openapi": "OpenAPI specs, as files or URLs",
    "mcp": "MCP servers: a URL, a command line, or a file of mcpServers",
}


def positive(text: str) -> int:
    if not (text.isdecimal() and 0 < len(text.lstrip("0")) < 10):
        raise argparse.ArgumentTypeError("expected a whole number from 1")
    return int(text)


def add_flag(parser: Any, name: str, *aliases: str, help: str, many: bool = False, **options: Any) -> None:
    if many:
        options |= {"action": "extend", "nargs": "+", "default": []}
    if options.get("type") is positive:
        options["metavar"] = "N"
    flags.add_flag(parser, name, help, aliases=aliases, **options)


def add_ray_flags(parser: Any, *, local: bool = True) -> None:
    if local:
        add_flag(parser, "local", action="store_true", help="run in this process, without Ray")
    about = "a cluster to join; `local` always starts an embedded Ray (default: $RAY_ADDRESS)"
    add_flag(parser, "ray_address", default=os.environ.get("RAY_ADDRESS") or None, metavar="ADDRESS", help=about)


def add_index_flags(parser: argparse.ArgumentParser, *, searches: bool = True, local: bool = True) -> None:
    parser.set_defaults(ranking=None, reranker=None, local=False)
    corpus = parser.add_argument_group("corpus")
    about = "corpus.tsv, a tool directory, query files, or a file of any source below"
    add_flag(corpus, "corpus", "corpus_tsv_path", many=True, metavar="SOURCE", help=about)
    for name, about in _TOOL_SOURCES.items():
        add_flag(corpus, name, many=True, metavar="SOURCE", help=about)
    group = parser.add_argument_group("retriever")
    add_flag(group, "retrieval_model_path", "model", metavar="MODEL", help=f"(default: {DEFAULT_MODEL})")
    about = "what the model embeds (default: what it was trained on)"
    add_flag(group, "document_text", choices=typing.get_args(Style), help=about)
    if searches:
        about = "dense is the cosine alone, as in ToolBench (default: hybrid)"
        add_flag(group, "ranking", choices=typing.get_args(Ranking), help=about)
        add_flag(group, "reranker", metavar="MODEL", help="a cross-encoder that reorders the best hits")
    add_flag(group, "index_dir", metavar="FOLDER", help="saved indexes (default: ~/.cache/toolgrove/indexes)")
    add_flag(group, "device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes a GPU if there is one")
    add_ray_flags(group, local=local)


def read_documents(arguments: argparse.Namespace, fallback: Sequence[str] = ()) -> list["Document"]:
    """`fallback` is the corpus if the flags name none."""
    from engine.retrieval.corpus import read_corpus

    given = {name: values for name in ("corpus", *_TOOL_SOURCES) if (values := getattr(arguments, name))}
    if not (given or fallback):
        raise InputError("--corpus is needed: the APIs to search")
    # Whatever a tool's file prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        plan = list_sources(plan_tools(load_settings(given or {"corpus": list(fallback)})))
        return read_corpus(plan.settings.corpus, named_bindings(plan), note)


def open_index(arguments: argparse.Namespace, documents: Sequence["Document"], *, on_ray: bool = False) -> "Index":
    """New documents are embedded through Ray Data with `on_ray` or a Ray address, unless `--local` is given."""
    from engine.retrieval.index import build_index

    options = resolve_options(
        arguments.retrieval_model_path,
        style=arguments.document_text,
        ranking=arguments.ranking,
        reranker=arguments.reranker,
        device=arguments.device,
    )
    embed = None
    if (on_ray or arguments.ray_address) and not arguments.local:
        from engine.distributed.embedding import embed_on_ray

        embed = partial(embed_on_ray, options=options, address=arguments.ray_address)
    return build_index(documents, options, arguments.index_dir, note, embed)
