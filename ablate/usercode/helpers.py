"""The user's own modules that a plugin imports: finding them beside it, and importing them where they are absent."""

import ast
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from ablate.errors import InputError

MAX_HELPERS = 2000


@dataclass(frozen=True)
class Helper:
    name: str  # dotted
    path: str
    code: bytes

    @property
    def is_package(self) -> bool:
        return Path(self.path).name == "__init__.py"

    @property
    def relative_path(self) -> str:
        """From the folder that it is imported from."""
        return self.name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")


def imports_in(code: bytes, package: str = "") -> Iterator[str]:
    """Every module that `code` may import, also inside a function."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):
        return  # running it names the line
    depth = len(package.split(".")) if package else 0
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _in_folder(name: str, folder: Path) -> Helper | None:
    base = folder.joinpath(*name.split("."))
    for file in (base / "__init__.py", base.with_name(f"{base.name}.py")):
        if file.is_file():
            return Helper(name, str(file), file.read_bytes())
    # As in Python, a folder without an __init__.py yields to an installed module of its name.
    if base.is_dir() and ("." in name or not getattr(PathFinder.find_spec(name), "origin", None)):
        return Helper(name, str(base / "__init__.py"), b"")
    return None


def find_helpers(names: Iterable[str], folder: Path) -> tuple[Helper, ...]:
    """Those of the modules `names` that lie in `folder`, their packages, and all that they import from there."""
    found: dict[str, Helper | None] = {}
    waiting = list(names)
    while waiting:
        parts = waiting.pop().split(".")
        if parts[0] in sys.stdlib_module_names or parts[0] == "ablate":
            continue
        for depth in range(1, len(parts) + 1):
            if (name := ".".join(parts[:depth])) not in found:
                found[name] = helper = _in_folder(name, folder)
                if helper:
                    waiting += imports_in(helper.code, name if helper.is_package else name.rpartition(".")[0])
            if not getattr(found[name], "is_package", False):
                break
    if len(helpers := [helper for _, helper in sorted(found.items()) if helper]) > MAX_HELPERS:
        raise InputError(f"it imports {len(helpers):,} files of {folder}; past {MAX_HELPERS:,}, install them")
    return tuple(helpers)


class HelperImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports helpers from the code that was read with the study, so that the driver and all workers run the same."""

    def __init__(self, helpers: Iterable[Helper]) -> None:
        self._helpers: dict[str, Helper] = {}
        self._displaced: dict[str, ModuleType] = {}
        for helper in helpers:
            if (other := self._helpers.setdefault(helper.name, helper)).code != helper.code:
                raise InputError(f"{other.path} and {helper.path} are both imported as {helper.name}; rename one")

    def install(self) -> None:
        self._displaced = {name: sys.modules.pop(name) for name in self._helpers if name in sys.modules}
        sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        sys.meta_path.remove(self)
        for name in self._helpers:
            sys.modules.pop(name, None)
        sys.modules.update(self._displaced)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if target or not (helper := self._helpers.get(name)):  # the user's own `reload` is to read the file
            return None
        folders = [str(Path(helper.path).parent)] if helper.is_package else None
        return importlib.util.spec_from_file_location(
            name, helper.path, loader=self, submodule_search_locations=folders
        )

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        """A module that a notebook imported itself is brought up to date in place."""
        earlier = self._displaced.get(spec.name)
        return earlier if getattr(earlier, "__file__", None) == spec.origin else None

    def exec_module(self, module: ModuleType) -> None:
        helper = self._helpers[module.__name__]
        exec(compile(helper.code, helper.path, "exec"), module.__dict__)
