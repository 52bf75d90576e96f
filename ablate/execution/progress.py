"""How far a launch has got: lines and bars in the terminal, and a heartbeat for the live page."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import TracebackType
from typing import Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ablate.console import messages, notify
from ablate.errors import RunFailed
from ablate.formatting import duration, percent, quantity
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder, read_versioned
from ablate.store.heartbeat import HEARTBEAT, Heartbeat, Standing
from ablate.store.records import TrialRecord
from ablate.study.sections import SearchSpec

QUIET_SECONDS = 60  # in a log, the longest silence while epochs pass
MAX_BARS = 12
TELLING_SHARE = 0.05  # of the budget that is left: so much must be seen spent before its pace is trusted
TELLING_SECONDS = 60  # or else so much time


def _share(record: TrialRecord) -> float:
    return len(record.curve) / record.train["epochs"] if record.status == "running" else 1


class Tracker:
    """Counts trials and seconds, and estimates the time left from the pace of this launch."""

    def __init__(self, total: int, trials: Iterable[TrialRecord], search: SearchSpec | None) -> None:
        self.total, self.slots = total, 0
        self.crowd = 1  # trials to a worker, whose time they share in their records
        self._search = search or SearchSpec()
        self._records = {record.trial: record for record in trials}
        self._statuses = Counter(record.status for record in self._records.values())
        self._spent = sum(record.seconds for record in self._records.values())
        self._ends: dict[int, float] = {}  # of each running task, by the pace of its own epochs
        self._started: float | None = None  # the first trial
        self._first_epoch: tuple[float, float] | None = None  # when it ended, and what was spent by then
        self._worked = 0.0  # in trials, by this launch
        self._slot_seconds = self._last_change = 0.0
        self._estimate = math.inf

    def note(self, record: TrialRecord, until: int = 0) -> None:
        """A running trial's task lasts `until` this epoch."""
        now, old = time.monotonic(), self._records.get(record.trial)
        self._started = self._started or now
        self._slot_seconds += len(self._ends) * (now - self._last_change)
        self._last_change = now
        if old:
            self._statuses[old.status] -= 1
            if record.trial in self._ends:  # or its epochs are of an earlier task
                self._worked += max(_share(record) - _share(old), 0)
        self._statuses[record.status] += 1
        self._records[record.trial] = record
        if gained := record.seconds - (old.seconds if old else 0):
            self._spent += gained
            self._first_epoch = self._first_epoch or (now, self._spent)
        # A new mapping, as the heartbeat reads this from its own thread.
        ends = {trial: end for trial, end in self._ends.items() if trial != record.trial}
        if record.status == "running":
            epochs, sharing = len(record.curve), math.ceil((len(ends) + 1) / self._workers)
            ends[record.trial] = now + (until - epochs) * sharing * record.seconds / max(epochs, 1)
        self._ends, self.slots = ends, max(self.slots, len(ends))
        self._estimate = min(self._by_trials(now - self._started), self._by_budget(now))

    @property
    def _workers(self) -> int:
        return max(math.ceil(self.slots / self.crowd), 1)

    @property
    def _done(self) -> int:
        return sum(count for status, count in list(self._statuses.items()) if status != "running")

    def _by_trials(self, elapsed: float) -> float:
        if self._search.budget and (self._search.pauses or self.total != self._search.trials):
            return math.inf
        left = self.total - self._done - sum(_share(self._records[trial]) for trial in self._ends)
        return elapsed / self._worked * left if self._worked and left > 0 else math.inf

    def _by_budget(self, now: float) -> float:
        """From the first epoch's end, since starting the workers takes time and spends nothing."""
        if not self._search.budget or not self._first_epoch:
            return math.inf
        elapsed, spent = now - self._first_epoch[0], self._spent - self._first_epoch[1]
        left = self._search.budget - self._spent
        if left <= 0 or spent <= 0 or (spent < TELLING_SHARE * left and elapsed < TELLING_SECONDS):
            return math.inf
        return left * max(elapsed / spent, 1 / self._workers)  # epochs that end together only seem faster

    def standing(self) -> Standing:
        now, ends, limit, left = time.monotonic(), self._ends, self._search.time_limit, self._estimate
        started = self._started or now
        if limit and self._started:
            last = max([started + limit, *ends.values()])  # running tasks go on beyond it
            if left < math.inf or now > started + limit:  # or else the work may run out long before
                left = min(left, last - now)
        open_seconds = self.slots * (self._last_change - started)
        return Standing(
            done=self._done,
            total=self.total,
            complete=self._statuses["complete"],
            paused=self._statuses["paused"],
            training=tuple(sorted(ends)),
            slots=self.slots or None,
            slots_used=self._slot_seconds / open_seconds if open_seconds > 0 else None,
            budget=self._search.budget,
            spent=self._spent,
            time_limit=limit,
            elapsed=now - started,
            seconds_left=left if 0 < left < math.inf else None,
        )


class ProgressDisplay:
    def __init__(self, tracker: Tracker, metric: str) -> None:
        self.tracker, self._metric = tracker, metric
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[note]}")
        self._bars = Progress(
            *columns, console=messages, transient=True, refresh_per_second=2, disable=not messages.is_terminal
        )
        self._study = self._bars.add_task("study", total=1, note="starting workers")
        self._bars.update(self._study, completed=tracker.standing().share)
        self._rows: dict[int, TaskID] = {}
        self._last_line = time.monotonic()

    def __enter__(self) -> "ProgressDisplay":
        self._bars.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def _noted(self, record: TrialRecord, until: int = 0) -> Standing:
        self.tracker.note(record, until)
        standing = self.tracker.standing()
        self._bars.update(self._study, completed=standing.share, note=standing.text)
        return standing

    def running(self, record: TrialRecord, until: int) -> None:
        standing, note = self._noted(record, until), f"epoch {len(record.curve)}/{record.train['epochs']}"
        if record.curve:
            note += f", {percent(record.curve[-1].scores.get(self._metric))}"
        if record.trial not in self._rows and len(self._rows) < MAX_BARS:
            self._rows[record.trial] = self._bars.add_task(f"  {record.name}", total=1, note="")
        if record.trial in self._rows:
            self._bars.update(self._rows[record.trial], completed=_share(record), note=note)
        if self._bars.disable and time.monotonic() - self._last_line > QUIET_SECONDS:
            self._line(f"{record.name}: {note}", standing)

    def ended(self, record: TrialRecord) -> None:
        if record.trial in self._rows:
            self._bars.remove_task(self._rows.pop(record.trial))
        score = percent(record.scores.get(self._metric))
        result = f"{score} at {quantity(record.flops)} FLOPs in {duration(record.seconds)}"
        outcome = result if record.status == "complete" else f"{record.status}: {record.reason}"
        if record.status == "paused":
            outcome = f"paused at {percent(record.curve[-1].scores[self._metric])} after epoch {len(record.curve)}"
        self._line(f"{record.name}: {outcome}", self._noted(record))

    def _line(self, text: str, standing: Standing) -> None:
        self._last_line = time.monotonic()
        if standing.budget:
            notify(f"{text}; {standing.text}")
        else:
            notify("; ".join([f"[{standing.done}/{standing.total}] {text}", *standing.outlook]))


CHECK_SECONDS = 0.5
BEAT_SECONDS = 10  # at the latest


class HeartbeatWriter:
    """From a thread, since the loop can wait for a whole epoch. A beat that cannot be written stops nothing."""

    def __init__(self, folder: RunFolder, standing: Callable[[], Standing], is_confirmation: bool) -> None:
        self.stopped: str | None = None  # why the launch ends with trials left, short of an exception
        self.ray_dashboard: str | None = None
        self._standing, self._is_confirmation = standing, is_confirmation
        self._file, self._ending = folder.path / HEARTBEAT, threading.Event()
        self._unfinished_study = self._last_of_study() if is_confirmation else None
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._write(self._beat())  # at once, for the report that a launch starts with

    def _last_of_study(self) -> Heartbeat | None:
        with suppress(OSError):
            if last := read_versioned(self._file, Heartbeat):
                if last.is_confirmation:
                    return last.unfinished_study
                return last.model_copy(update={"stopped": last.stopped or "Interrupted"})
        return None

    def _beat(self) -> Heartbeat:
        return Heartbeat(
            **dict(self._standing()),
            ray_dashboard=self.ray_dashboard,
            stopped=self.stopped,
            is_confirmation=self._is_confirmation,
            unfinished_study=self._unfinished_study,
        )

    def _write(self, beat: Heartbeat) -> None:
        with suppress(RunFailed, OSError):
            write_atomically(self._file, beat.model_dump_json(indent=1))

    def _keep_beating(self) -> None:
        told, due = None, 0.0
        while not self._ending.wait(CHECK_SECONDS):
            beat = self._beat()
            if (news := (beat.text, beat.training, beat.ray_dashboard)) != told or time.monotonic() > due:
                self._write(beat)
                told, due = news, time.monotonic() + BEAT_SECONDS

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ending.set()
        self._thread.join()
        if error:
            self.stopped = "Stopped by an error" if isinstance(error, Exception) else "Interrupted"
        if self.stopped:
            return self._write(self._beat())
        if self._unfinished_study:
            return self._write(self._unfinished_study)
        with suppress(OSError):
            self._file.unlink()
