"""Read the user's copy of BFCL: a clone, its `bfcl_eval` folder, or the wheel."""

import ast
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.core.errors import InputError, expecting, one_line
from engine.core.files import parse_records
from engine.core.literals import Json

_PLACES = ("", "bfcl_eval/", "berkeley-function-call-leaderboard/bfcl_eval/")
_WORDING = ("_func_doc_language_specific_pre_processing", "_get_language_specific_hint", "is_java", "is_js")
_ADVICE = "expected BFCL v4: a clone of gorilla, its bfcl_eval folder, or the wheel of bfcl-eval"


@dataclass(frozen=True, slots=True)
class Copy:
    """Every failure is an `InputError` that names the file."""

    path: str

    def text(self, name: str) -> str:
        with self._package() as package:
            return (package / name).read_text(encoding="utf-8-sig")

    def records(self, name: str) -> list[Any]:
        return list(parse_records(self.text(name), f"{self.path}: {name}"))

    def constant(self, module: str, name: str) -> Any:
        """The value of a plain assignment. The module is not run."""
        with expecting(f"{self.path}: {module}", "BFCL v4"):
            assignments = (each for each in ast.parse(self.text(module)).body if isinstance(each, ast.Assign))
            return ast.literal_eval({ast.unparse(each.targets[0]): each.value for each in assignments}[name])

    def wording(self) -> Callable[[list[Json], str], list[Json]]:
        """BFCL's own function that adds a category's language to its schemas, in place.

        Only the few functions that it needs are run, since their module imports packages that we do not have.
        """
        with expecting(f"{self.path}: utils.py", "BFCL v4"):
            found = {
                each.name: each for each in ast.parse(self.text("utils.py")).body if isinstance(each, ast.FunctionDef)
            }
            scope: dict[str, Any] = {"json": json}
            exec(compile(ast.Module([found[name] for name in _WORDING], []), "utils.py", "exec"), scope)
            return scope[_WORDING[0]]

    @contextmanager
    def _package(self) -> Iterator[Path | zipfile.Path]:
        given = Path(self.path)
        try:
            with nullcontext() if given.is_dir() else zipfile.ZipFile(given) as wheel:
                places = (zipfile.Path(wheel, place) if wheel else given / place for place in _PLACES)
                package = next(
                    (place for place in places if (place / "data").exists() and (place / "utils.py").exists()), None
                )
                if package is None:
                    raise InputError(f"{self.path}: {_ADVICE}")
                yield package
        except (OSError, KeyError, UnicodeDecodeError, zipfile.BadZipFile) as error:
            raise InputError(f"{self.path}: {one_line(error)}; {_ADVICE}") from None
