"""What a retriever is trained on: the queries of a training folder, their negatives, and batches of both."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from engine.core.errors import InputError
from engine.core.terminal import Note
from engine.retrieval.documents import Document, merged
from engine.retrieval.index import VectorIndex
from engine.retrieval.settings import RetrieverTraining
from engine.toolbench.corpus import CORPUS_FILE, Label, Labelled, read_corpus_tsv, read_split

MAX_VALIDATION = 2000
_MINED_FROM = 20


@dataclass(frozen=True, slots=True)
class Data:
    documents: Sequence[Document]
    train: Sequence[Labelled]
    validation: Sequence[Labelled]
    test: Sequence[Labelled]


@dataclass(frozen=True, slots=True)
class Batch:
    """Pair i wants `documents[targets[i]]` for `questions[rows[i]]`.

    `hidden[i]` marks the other documents that are relevant to its question, and so are no negatives.
    """

    questions: list[str]
    documents: list[str]
    rows: list[int]
    targets: list[int]
    hidden: list[list[bool]]


def read_data(recipe: RetrieverTraining, note: Note) -> Data:
    documents, (train, test) = read_folder(recipe.data_path, ["train", "test"], note)
    return Data(documents, *set_aside(train, recipe.validation_share, recipe.seed), test)


def read_folder(folder: str, splits: Sequence[str], note: Note) -> tuple[list[Document], list[list[Labelled]]]:
    """The corpus of a training folder, and the queries of each split."""
    by_id: dict[str, Document] = {}
    for place, docid, raw in read_corpus_tsv(Path(folder, CORPUS_FILE)):
        document = Document.parse(raw, place)
        if by_id.setdefault(docid, document).key != document.key:
            raise InputError(f"{place}: docid {docid[:80]} was that of another API before")
    if not by_id:
        raise InputError(f"{Path(folder, CORPUS_FILE)}: the corpus is empty: there is no API to search")
    labels = {docid: document.label for docid, document in by_id.items()}
    queries = [read_split(folder, split, labels) for split in splits]
    for split, found in zip(splits, queries, strict=True):
        if not found:
            raise InputError(f"{Path(folder, f'{split}.query.txt')}: there are no queries")
    return merged(by_id.values(), note), queries


def set_aside(queries: Sequence[Labelled], share: float, seed: int) -> tuple[list[Labelled], list[Labelled]]:
    """Split into training and validation queries. Queries with one text become one, with all their APIs."""
    by_text: dict[str, Labelled] = {}
    for query in queries:
        first = by_text.setdefault(query.question, query)
        by_text[query.question] = replace(first, relevant=first.relevant | query.relevant)
    distinct = sorted(by_text.values(), key=lambda query: query.question)
    if len(distinct) < 2:
        raise InputError("training needs two different queries at least: one is set aside for validation")
    random.Random(seed).shuffle(distinct)
    size = min(max(round(share * len(distinct)), 1), MAX_VALIDATION, len(distinct) - 1)
    return distinct[size:], distinct[:size]


class Examples:
    """Negatives come only from tools that some training query needs.

    Any other tool would be pushed away and never pulled near, which is wrong for the tools that a user adds later.
    A document goes by its text, so a relevant API's twin under another name is no negative either.
    """

    def __init__(self, queries: Sequence[Labelled], documents: Sequence[Document], texts: Sequence[str]) -> None:
        tools = {tool for query in queries for tool, _ in query.relevant}
        places: dict[str, int] = {}
        by_label: dict[Label, set[int]] = {}
        for document, text in zip(documents, texts, strict=True):
            if document.api.tool_name in tools:
                by_label.setdefault(document.label, set()).add(places.setdefault(text, len(places)))
        self.questions = [query.question for query in queries]
        self.texts = list(places)
        self.relevant = [{place for label in query.relevant for place in by_label[label]} for query in queries]
        self.pairs = [(row, place) for row, own in enumerate(self.relevant) for place in sorted(own)]

    def mine(self, questions: np.ndarray, texts: np.ndarray, *, gpu: bool = False) -> list[list[int]]:
        """From the vectors of `self.questions` and `self.texts`: each question's nearest irrelevant documents."""
        nearest = VectorIndex(texts, gpu=gpu).nearest(questions, _MINED_FROM + max(map(len, self.relevant)))
        return [
            [place for place in row.tolist() if place not in own][:_MINED_FROM]
            for row, own in zip(nearest, self.relevant, strict=True)
        ]

    def batches(self, size: int, count: int, mined: Sequence[list[int]], hard: int, seed: int) -> Iterator[Batch]:
        """`count` batches in a seeded order. Each pair brings `hard` of its question's mined negatives."""
        chance = random.Random(seed)
        pairs = chance.sample(self.pairs, len(self.pairs))
        for start in range(0, count * size, size):
            chosen = [pairs[at % len(pairs)] for at in range(start, start + min(size, len(pairs)))]
            extra = [n for row, _ in chosen if hard for n in chance.sample(mined[row], min(hard, len(mined[row])))]
            rows = list(dict.fromkeys(row for row, _ in chosen))
            columns = list(dict.fromkeys([*(place for _, place in chosen), *extra]))
            yield Batch(
                questions=[self.questions[row] for row in rows],
                documents=[self.texts[place] for place in columns],
                rows=[rows.index(row) for row, _ in chosen],
                targets=[columns.index(place) for _, place in chosen],
                hidden=[[c != place and c in self.relevant[row] for c in columns] for row, place in chosen],
            )
