"""Calling `data.factory`. Only the launching process does: workers get pixels."""

import importlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.errors import InputError, suggest
from ablate.study.data import GIVEN_IN_PYTHON
from ablate.study.study import Study


@dataclass(frozen=True)
class Home:
    """Where a factory's code runs, so that a study gives the same data from any working directory."""

    folder: Path  # what its relative paths start from
    modules: Path  # where its helpers lie

    @contextmanager
    def entered(self) -> Iterator[None]:
        known = set(sys.modules)
        sys.path.insert(0, str(self.modules))
        importlib.invalidate_caches()
        try:
            with chdir(self.folder), redirect_stdout(sys.stderr):  # stdout is for results
                yield
        finally:
            # Forgotten, so that the next study in this process imports its own helpers, as they are then.
            own = set(filter(self._holds, set(sys.modules) - known))
            for name in [name for name in sys.modules if name.partition(".")[0] in own]:
                del sys.modules[name]
            if str(self.modules) in sys.path:
                sys.path.remove(str(self.modules))

    def _holds(self, name: str) -> bool:
        if "." in name or not (spec := getattr(sys.modules[name], "__spec__", None)):
            return False
        return any(
            Path(place).parent == self.modules for place in spec.submodule_search_locations or [spec.origin or ""]
        )


@dataclass(frozen=True)
class FactoryResult:
    """What a factory returned. Its items must be read inside `home.entered()` too."""

    datasets: Any
    home: Home


def factory_datasets(study: Study) -> FactoryResult | None:
    """A module is first looked for beside the study file."""
    if not (reference := study.spec.data.factory):
        return None
    if reference == GIVEN_IN_PYTHON:
        raise InputError(
            "this run's data sets came from run_study(datasets=...); "
            "name a function that returns them, as in --set data.factory=my_data.py:make"
        )
    place, _, name = reference.rpartition(":")
    folder = (study.folder if study.folder.is_dir() else Path()).absolute()  # a run may have left its study behind
    home = Home(folder, Path(place).parent if place.endswith(".py") else folder)
    try:
        with home.entered():
            return FactoryResult(_function(place, name)(), home)
    except (Exception, SystemExit) as error:  # a script may parse our arguments, and exit
        raise InputError(f"data.factory: {_cause(error, home)}") from error


def transform_named(reference: str) -> Any:
    """For `--transform`. Its file is looked for from the working directory."""
    place, _, name = reference.rpartition(":")
    if not place:
        raise InputError(f"--transform {reference}: expected file.py:name, package.module:name or none")
    home = Home(Path.cwd(), Path(place).absolute().parent if place.endswith(".py") else Path.cwd())
    try:
        with home.entered():
            return _function(place, name)
    except (Exception, SystemExit) as error:
        raise InputError(f"--transform: {_cause(error, home)}") from error


def _function(place: str, name: str) -> Any:
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"there is no file {place}")
    names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    if not callable(function := names.get(name)):
        functions = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{place} has no function {name!r}; {suggest(name, functions)}")
    return function


def _cause(error: BaseException, home: Home) -> str:
    if isinstance(error, InputError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    own = [
        frame for frame in frames if Path(frame.filename).is_relative_to(home.modules) and frame.filename != __file__
    ]
    where = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    hint = f". Its relative paths start from {home.folder}" if isinstance(error, FileNotFoundError) else ""
    return f"{where}{type(error).__name__}: {error}{hint}"
