"""Telling the live page that a launch is alive, and how far it has got."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from ablate.errors import RunFailed
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder
from ablate.store.heartbeat import HEARTBEAT, Heartbeat

CHECK_SECONDS = 0.5
BEAT_SECONDS = 10  # at the latest


class HeartbeatWriter:
    """From a thread, since the loop can wait for a whole epoch. A beat that cannot be written stops nothing."""

    def __init__(self, folder: RunFolder, done: int, total: int) -> None:
        self.progress: Callable[[], dict[str, Any]] = lambda: {"done": done, "total": total}
        self.stopped: str | None = None  # why the launch ends with trials left, short of an exception
        self._file, self._ending = folder.path / HEARTBEAT, threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._write()  # at once, for the report that a launch starts with

    def _write(self) -> None:
        with suppress(RunFailed, OSError):
            write_atomically(self._file, Heartbeat(**self.progress(), stopped=self.stopped).model_dump_json(indent=1))

    def _keep_beating(self) -> None:
        told, due = self.progress(), time.monotonic() + BEAT_SECONDS
        while not self._ending.wait(CHECK_SECONDS):
            if (now := self.progress()) != told or time.monotonic() > due:
                self._write()
                told, due = now, time.monotonic() + BEAT_SECONDS

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ending.set()
        self._thread.join()
        if error:
            self.stopped = "Stopped by an error" if isinstance(error, Exception) else "Interrupted"
        if self.stopped:
            return self._write()
        with suppress(OSError):
            self._file.unlink()
