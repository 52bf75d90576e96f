"""The user's code that only the launching process runs, such as `data.factory`. No copy of it is sent or kept."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.errors import InputError
from ablate.usercode.plugins import callable_in, run_file

MODULE = "ablate_local_file"


@dataclass(frozen=True)
class LocalCode:
    """It runs in `folder`, so that a study gives the same data from any working directory."""

    reference: str
    folder: Path

    @property
    def _place(self) -> str:
        return self.reference.rpartition(":")[0]

    @property
    def _imports_from(self) -> Path:
        return (self.folder / self._place).parent if self._place.endswith(".py") else self.folder

    def load(self) -> Callable[..., Any]:
        """To be called inside `entered()`."""
        if not self._place.endswith(".py"):
            return callable_in(importlib.import_module(self._place), self.reference)
        if not (file := self.folder / self._place).is_file():
            raise InputError(f"there is no file {file}")
        return callable_in(run_file(str(file), file.read_bytes(), MODULE), self.reference)

    @contextmanager
    def entered(self) -> Iterator[None]:
        known, path = set(sys.modules), str(self._imports_from)
        sys.path.insert(0, path)
        importlib.invalidate_caches()
        try:
            with chdir(self.folder), redirect_stdout(sys.stderr):  # stdout is for results
                yield
        finally:
            # Forgotten, so that the next study in this process imports its own helpers, as they are then.
            own = {MODULE, *filter(self._is_helper, set(sys.modules) - known)}
            for name in [name for name in sys.modules if name.partition(".")[0] in own]:
                del sys.modules[name]
            if path in sys.path:
                sys.path.remove(path)

    def _is_helper(self, name: str) -> bool:
        if "." in name or not (spec := getattr(sys.modules[name], "__spec__", None)):
            return False
        places = spec.submodule_search_locations or [spec.origin or ""]
        return any(Path(place).parent == self._imports_from for place in places)
