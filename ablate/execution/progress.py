"""How far a launch has got: lines and bars in the terminal, and a heartbeat for the live page."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ablate.console import messages, notify
from ablate.errors import RunFailed
from ablate.formatting import duration, percent, quantity
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder
from ablate.store.heartbeat import HEARTBEAT, Heartbeat
from ablate.store.records import TrialRecord

QUIET_SECONDS = 60  # in a log, the longest silence while epochs pass
MAX_BARS = 12


class ProgressDisplay:
    def __init__(self, total: int, done: Iterable[int], metric: str) -> None:
        """`done` are the trials that have ended or are paused."""
        self.total, self._done, self._metric = total, set(done), metric
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[note]}")
        self._bars = Progress(
            *columns, console=messages, transient=True, refresh_per_second=2, disable=not messages.is_terminal
        )
        self._study = self._bars.add_task("study", total=total, completed=self.done, note="starting workers")
        self._rows: dict[int, TaskID] = {}
        self._shares: dict[int, float] = {}  # of each running trial's epochs
        self._first: tuple[float, float] | None = None  # the time and the progress when training began
        self._seconds_left: float | None = None
        self._last_line = time.monotonic()

    @property
    def done(self) -> int:
        return len(self._done)

    def __enter__(self) -> "ProgressDisplay":
        self._bars.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def facts(self) -> dict[str, Any]:
        """For the heartbeat, which asks from its own thread."""
        return {
            "done": self.done,
            "total": self.total,
            "training": tuple(self._shares),
            "seconds_left": self._seconds_left,
        }

    def _outlook(self) -> str:
        progress = self.done + sum(self._shares.values())
        since, before = self._first = self._first or (time.monotonic(), progress)
        self._bars.update(self._study, total=self.total, completed=progress)
        if progress <= before or progress >= self.total:
            self._seconds_left = None
            return ""
        left = self._seconds_left = (time.monotonic() - since) / (progress - before) * (self.total - progress)
        self._bars.update(self._study, note=f"{self.done}/{self.total}, about {duration(left)} left")
        return f"; about {duration(left)} left"

    def running(self, record: TrialRecord) -> None:
        self._done.discard(record.trial)
        epochs, share = record.train["epochs"], len(record.curve) / record.train["epochs"]
        if record.trial not in self._shares and self._first:  # epochs of an earlier launch took none of our time
            self._first = self._first[0], self._first[1] + share
        self._shares[record.trial] = share
        note = f"epoch {len(record.curve)}/{epochs}" + (
            f", {percent(record.curve[-1].scores.get(self._metric))}" if share else ""
        )
        if record.trial not in self._rows and len(self._rows) < MAX_BARS:
            self._rows[record.trial] = self._bars.add_task(f"  {record.name}", total=1, note="")
        if record.trial in self._rows:
            self._bars.update(self._rows[record.trial], completed=share, note=note)
        outlook = self._outlook()
        if self._bars.disable and time.monotonic() - self._last_line > QUIET_SECONDS:
            self._line(f"{record.name}: {note}{outlook}")

    def ended(self, record: TrialRecord) -> None:
        self._done.add(record.trial)
        self._shares.pop(record.trial, None)
        if record.trial in self._rows:
            self._bars.remove_task(self._rows.pop(record.trial))
        score = percent(record.scores.get(self._metric))
        result = f"{score} at {quantity(record.flops)} FLOPs in {duration(record.seconds)}"
        outcome = result if record.status == "complete" else f"{record.status}: {record.reason}"
        if record.status == "paused":
            outcome = f"paused at {percent(record.curve[-1].scores[self._metric])} after epoch {len(record.curve)}"
        self._line(f"{record.name}: {outcome}{self._outlook()}")

    def _line(self, text: str) -> None:
        self._last_line = time.monotonic()
        notify(f"[{self.done}/{self.total}] {text}")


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
