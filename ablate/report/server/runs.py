"""The runs under a folder, which need not exist yet."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ablate.errors import InputError
from ablate.store.folder import RunFolder
from ablate.store.watching import RunState, RunWatcher

DEEPEST = 4  # folders down


def _runs_under(folder: Path, depth: int) -> Iterator[tuple[int, Path]]:
    """Each with the time of its last change of plan. Links are not followed, as they can lead anywhere."""
    with suppress(OSError):  # it was removed just now, or is someone else's
        if (run := RunFolder(folder)).is_run():
            file = run.manifest_file if run.manifest_file.is_file() else run.manifest_copy
            yield file.stat().st_mtime_ns, folder
        elif depth:
            with os.scandir(folder) as entries:
                inside = [e.path for e in entries if e.is_dir(follow_symlinks=False) and not e.name.startswith(".")]
            for path in inside:
                yield from _runs_under(Path(path), depth - 1)


class Runs:
    def __init__(self, folder: Path) -> None:
        self.root = folder.expanduser().absolute()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{folder} is not a folder. Give a run, or a folder of runs.")
        self._watchers: dict[str, RunWatcher] = {}
        self._next_search = 0.0

    def names(self) -> list[str]:
        """Their paths from the folder, the most recently launched first."""
        if (started := time.monotonic()) >= self._next_search:
            found = {self._name(path): path for _, path in sorted(_runs_under(self.root, DEEPEST), reverse=True)}
            self._watchers = {name: self._watchers.get(name) or RunWatcher(RunFolder(at)) for name, at in found.items()}
            spent = time.monotonic() - started
            if spent > 0.2:  # a data set may lie among the runs
                self._next_search = started + 20 * spent
        return list(self._watchers)

    def _name(self, path: Path) -> str:
        name = self.root.resolve().name if path == self.root else path.relative_to(self.root).as_posix()
        return name.encode(errors="replace").decode()

    def look(self, name: str) -> RunState:
        # A name comes from the browser, so it is looked up and never joined to a path.
        if watcher := self._watchers.get(name) or (name in self.names() and self._watchers.get(name)):
            return watcher.look()
        raise InputError(f"there is no run named {name} in {self.root}: was it moved or deleted?")
