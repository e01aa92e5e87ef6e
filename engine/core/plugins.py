"""Load the user's Python code, by `file.py:name`, `module:name` or an entry point, and tell when it has changed."""

import ast
import hashlib
import importlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from engine.core.errors import InputError, ToolgroveError, one_line
from engine.core.files import read_text

MAX_SOURCE_BYTES = 16 << 20
_MODULE_FACTS = ("__file__", "__package__", "__path__", "__spec__", "__loader__")
_OURS = Path(__file__).parents[1]
_INSTALLED = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}


@dataclass(frozen=True, slots=True)
class Reference:
    """A file's text travels with its reference, so a worker does not need the file."""

    location: str
    name: str | None = None
    text: str | None = None

    @classmethod
    def parse(cls, spec: str) -> "Reference":
        location, _, name = spec.rpartition(":")
        if not (location and name.isidentifier()):
            location, name = spec, ""
        if location.endswith(".py"):
            return cls(os.path.abspath(location), name or None, read_text(location, MAX_SOURCE_BYTES))
        return cls(location, name or None)

    def load(self) -> Any:
        """The named object, or the module itself."""
        return self.pick(self.module())

    def make(self, method: str, *arguments: Any) -> Any:
        """Call the named class or function, which must give an object with that `method`."""
        return instance_of(self.load(), method, *arguments, name=f"{os.path.basename(self.location)}:{self.name}")

    def module(self) -> ModuleType:
        """It is run once in a process."""
        return _import(self.location) if self.text is None else run_source(self.location, self.text)

    def fresh_module(self) -> ModuleType:
        """The module's code run again, so that none of its own state is shared. What it imports is."""
        first = self.module()
        module = ModuleType(first.__name__)
        vars(module).update({name: vars(first)[name] for name in _MODULE_FACTS if name in vars(first)})
        exec(_compiled(self), vars(module))
        return module

    def pick(self, module: ModuleType) -> Any:
        if self.name and not hasattr(module, self.name):
            raise InputError(f"{self.location}: there is no {self.name}")
        return getattr(module, self.name) if self.name else module

    def identity(self) -> str:
        source = self.location if self.text is None else hashlib.sha256(self.text.encode()).hexdigest()[:16]
        return f"{source}:{self.name}" if self.name else source


def find_plugin(kind: str, name: str) -> Reference | None:
    """The code that `name` stands for: a place in a file or a module, or an entry point of `toolgrove.<kind>`."""
    if ":" in name:
        return Reference.parse(name)
    return next(
        (Reference(each.module, each.attr) for each in entry_points(group=f"toolgrove.{kind}", name=name)), None
    )


def require_plugin(kind: str, name: str, built_in: Iterable[str] = ()) -> Reference:
    if found := find_plugin(kind, name):
        return found
    known = [*built_in, *entry_points(group=f"toolgrove.{kind}").names, "file.py:name"]
    raise InputError(f"{name!r} is none of the {kind}; use {' or '.join(known)}")


def instance_of(factory: Any, method: str, *arguments: Any, name: str) -> Any:
    """Raises `InputError`, which starts with `name`, if the factory fails or its result lacks the `method`."""
    try:
        made = factory(*arguments)
    except ToolgroveError:
        raise
    except Exception as error:
        raise InputError(f"{name}: calling it failed: {one_line(error)}") from None
    if not callable(getattr(made, method, None)):
        raise InputError(f"{name}: it must give an object with the method `{method}`")
    return made


@cache
def _compiled(reference: Reference) -> CodeType:
    module = reference.module()
    return compile(reference.text or inspect.getsource(module), str(module.__file__), "exec")


def run_source(path: str, text: str) -> ModuleType:
    """Run a file once in this process. It can import the files beside it."""
    name = "toolgrove_user_" + hashlib.sha256(repr((path, text)).encode()).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = path
        _search_in(str(Path(path).parent))
        try:
            exec(compile(text, path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(f"{path}: loading it failed: {one_line(error)}") from None
    return sys.modules[name]


def _import(name: str) -> ModuleType:
    _search_in(os.getcwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"{name}: importing it failed: {one_line(error)}") from None


def _search_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def code_name(code: Any) -> str:
    """A name that changes with the text of a reference's file or of a function. A reference must load."""
    if isinstance(code, Reference):
        code.load()
        return code.identity()
    name = getattr(code, "__qualname__", type(code).__qualname__)
    with suppress(OSError, TypeError):
        return f"{name}:{digest_all([inspect.getsource(code)])}" if inspect.isroutine(code) else name
    return name


def digest_all(parts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:16]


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
