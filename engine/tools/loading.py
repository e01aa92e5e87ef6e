"""Load the user's Python code from `file.py`, `file.py:name`, `module` or `module:name`."""

import hashlib
import importlib
import inspect
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from engine.core.errors import InputError, one_line
from engine.core.files import read_text

MAX_SOURCE_BYTES = 16 << 20
_MODULE_FACTS = ("__file__", "__package__", "__path__", "__spec__", "__loader__")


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
