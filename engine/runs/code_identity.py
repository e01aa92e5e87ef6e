"""A digest of the user's code: what was named, and the user's own modules that this imports."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.tools.loading import Reference

_OURS = Path(__file__).parents[1]
_INSTALLED = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}


def code_digest(sources: Iterable[Any]) -> str:
    """Of references, functions, classes and objects. The files may move; a library's are not read."""
    texts: set[str] = set()
    seen: set[Path] = set()
    for source in sources:
        if isinstance(source, Reference):
            file = getattr(source.module(), "__file__", None)
            if file and not Path(file).is_relative_to(_OURS):
                texts.update(_with_imports(Path(file), seen, source.text))
        else:
            with suppress(OSError, TypeError):
                texts.add(
                    inspect.getsource(source if inspect.isroutine(source) or inspect.isclass(source) else type(source))
                )
    return hashlib.sha256(ascii(sorted(texts)).encode()).hexdigest()[:16]


def imported_code(module: ModuleType | None, text: str | None = None) -> list[str]:
    """The text of each of the user's own modules that this one imports. `text` is its own, if that is known."""
    file = getattr(module, "__file__", None)
    return sorted(list(_with_imports(Path(file), set(), text))[1:]) if file else []


def _with_imports(file: Path, seen: set[Path], text: str | None = None) -> Iterator[str]:
    if file in seen or file.suffix != ".py":
        return
    seen.add(file)
    with suppress(OSError, SyntaxError, ValueError):
        text = file.read_text("utf-8-sig") if text is None else text
        yield text
        for node in ast.walk(ast.parse(text)):
            for imported in _files_of(node, file):
                yield from _with_imports(imported, seen)


def _files_of(node: ast.AST, importer: Path) -> Iterator[Path]:
    """The user's files that an import statement can load. Nothing is imported to find them."""
    roots = [importer.parent, *(Path(entry or ".").absolute() for entry in sys.path)]
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
        roots = list(importer.parents[node.level - 1 : node.level]) if node.level else roots
    else:
        return
    for parts in (name.split(".") for name in names):
        for stem in (root.joinpath(*parts[:end]) for root in roots for end in range(1, len(parts) + 1)):
            for file in (stem.with_suffix(".py"), stem / "__init__.py"):
                foreign = any(map(file.is_relative_to, (_OURS, *_INSTALLED))) and not getattr(node, "level", 0)
                if not foreign and file.is_file():
                    yield file
