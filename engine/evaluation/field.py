"""The field of an evaluation: its runs, laid over the test set of each subset."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from engine.core.errors import InputError
from engine.evaluation.attempts import MISSING, Attempt
from engine.evaluation.folders import Part, read_parts
from engine.toolbench.subsets import id_order, in_order, listed_ids

_NAMED = re.compile(r"([^=/\\]+)=(.+)", re.DOTALL)
_NAME = re.compile(r'[^./\\<>:"|?*][^/\\<>:"|?*]{0,99}')


@dataclass(frozen=True, slots=True)
class Field:
    """`runs` maps a name to its subsets, and each of those to its repeats."""

    runs: dict[str, dict[str, list[Part]]]
    test_ids: dict[str, list[str]]
    warnings: list[str]

    def attempts(self, subset: str, query_id: str) -> dict[str, list[Attempt]]:
        """For each run that has the subset, one attempt for each repeat."""
        parts = {name: subsets[subset] for name, subsets in self.runs.items() if subset in subsets}
        return {name: [part.attempts.get(query_id, MISSING) for part in repeats] for name, repeats in parts.items()}

    def queries(self) -> list[tuple[str, str]]:
        return [(subset, query_id) for subset, ids in self.test_ids.items() for query_id in ids]


def split_name(run: str | os.PathLike[str]) -> tuple[str | None, str]:
    """`NAME=PATH` or `PATH`. A path that exists is taken whole, since sweeps put `=` in their folders' names."""
    text = os.fspath(run)
    named = None if os.path.exists(text) else _NAMED.fullmatch(text)
    return (named[1], named[2]) if named else (None, text)


def read_field(
    runs: Sequence[tuple[str | None, str]], test_ids: str | None, method: str | None = None, *, by_stem: bool = False
) -> Field:
    """Paths of one name make one run: of several subsets, or where the subset is the same, of repeats.

    With `by_stem`, a file's name is its subset, whether or not it is one of the six.
    """
    grouped: dict[str, dict[str, list[Part]]] = {}
    places: set[tuple[str, str]] = set()
    for given, location in runs:
        for part in read_parts(location, method):
            name = given or part.owner
            part = replace(part, subset=Path(location).stem) if by_stem else part
            if not (_NAME.fullmatch(name) and name.isprintable()):
                raise InputError(f"{name!r} cannot name a run, as it cannot be part of a file name; give NAME=PATH")
            subsets = grouped.setdefault(name, {})
            for other in (other for repeats in subsets.values() for other in repeats):
                if (other.method, other.model) != (part.method, part.model):
                    raise InputError(
                        f"{other.place} and {part.place} differ in method or model, so they cannot both be "
                        f"{name}; give each as NAME=PATH"
                    )
                if not given and other.subset == part.subset and Path(other.place).parent != Path(part.place).parent:
                    raise InputError(
                        f"{other.place} and {part.place} would both be named {name}; give each as NAME=PATH, "
                        "with one name for repeats"
                    )
            if (name, part.place) in places:
                raise InputError(f"{part.place} is given twice")
            places.add((name, part.place))
            subsets.setdefault(part.subset, []).append(part)

    names = in_order(subset for subsets in grouped.values() for subset in subsets)
    ids: dict[str, list[str]] = {}
    warnings: list[str] = []
    for subset in names:
        parts = [part for subsets in grouped.values() for part in subsets.get(subset, ())]
        if test_ids:
            ids[subset] = listed_ids(test_ids, subset, only=len(names) == 1)
        else:
            ids[subset] = sorted({key for part in parts for key in part.attempts}, key=id_order)
        if not ids[subset]:
            raise InputError(f"{parts[0].place}: it holds no answers")
        warnings += _doubts(subset, parts, ids[subset], listed=bool(test_ids))
    for name, subsets in grouped.items():
        if lacking := [subset for subset in names if subset not in subsets]:
            warnings.append(f"{name} has no answers for {', '.join(lacking)}, so its mean is over fewer subsets.")
    return Field(grouped, ids, warnings)


def _doubts(subset: str, parts: list[Part], ids: list[str], *, listed: bool) -> Iterator[str]:
    if not listed and not any(part.listed for part in parts):
        yield f"{subset}: only the {len(ids)} queries with a file are counted. Pass --test_ids to count the rest."
    for part in parts:
        if extra := len(part.attempts.keys() - set(ids)):
            yield f"{part.place}: {extra} of its queries are not in the test set, and are left out."
    texts = [{a.answer.query.strip() for p in parts if (a := p.attempts.get(key, MISSING)).answer} for key in ids]
    if mixed := sum(len(versions) > 1 for versions in texts):
        yield f"{subset}: {mixed} ids stand for different queries in different runs, so the runs do not compare."
