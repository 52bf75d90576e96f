"""The one process of a card or of some CPUs. Its trials take turns in one thread, and on a card their work overlaps."""

import bdb
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ablate.console import diverted
from ablate.errors import RunFailed
from ablate.execution.events import Event, failure
from ablate.execution.executor import LaunchContext
from ablate.execution.resources import Resources
from ablate.execution.workers.trial import Events, Trial, WorkerState
from ablate.models.kernel_switch import kernels_allowed
from ablate.schedulers.scheduler import Task
from ablate.training.device import configure_process, use_precision
from ablate.training.lanes import Lane, Ready, new_lane
from ablate.training.randomness import OwnRandomState

TURN_SECONDS = 0.02  # of the host's time
NAP_SECONDS = 0.0005  # while every trial waits


class SharedClock:
    """Runs n times slower while n trials share the device, so that their times add up to the device's."""

    def __init__(self) -> None:
        self._total, self._since, self._sharers = 0.0, 0.0, 0

    def __call__(self) -> float:
        return self._total + ((time.perf_counter() - self._since) / self._sharers if self._sharers else 0)

    def share_among(self, trials: int) -> None:
        """With none, it stands still."""
        self._total, self._since, self._sharers = self(), time.perf_counter(), trials


@dataclass
class _ActiveTrial:
    trial: int
    events: Events
    device: torch.device
    lane: Lane
    precision: str
    host_seconds: float  # the trial that has had least goes next
    random_state: OwnRandomState = field(default_factory=OwnRandomState)
    ready: Ready | None = None
    last_turn: float = field(default_factory=time.monotonic)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """All that is the process's, and that a trial must have for itself."""
        use_precision(self.device, self.precision)
        with self.random_state.entered(), self.lane.entered():
            yield


class Worker:
    def __init__(self, context: LaunchContext, rank: int = 0) -> None:
        self._clock = SharedClock()
        self._shared = WorkerState(context, rank, self._clock)
        self._active: dict[int, _ActiveTrial] = {}
        self._free_lanes: list[Lane] = []

    def join(self, task: Task, resources: Resources) -> None:
        """The first loads the data, which on a card can take longer than a hang may."""
        on_gpu = resources.gpus and torch.cuda.is_available()  # Ray's GPUs may be only logical
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        configure_process(resources.threads)
        self._shared.batches(task.record, device, resources)  # before a lane is taken, in case it fails
        lane = self._free_lanes.pop() if self._free_lanes else new_lane(device)
        events, record = Trial(task, resources, device, lane, self._shared).events(), task.record
        least = min((active.host_seconds for active in self._active.values()), default=0.0)
        self._active[record.trial] = _ActiveTrial(record.trial, events, device, lane, record.train["precision"], least)

    def leave(self, trial: int) -> None:
        """Raises if the device can no longer be used."""
        if active := self._active.pop(trial, None):
            active.lane.clear()  # first, as queued work may still use the trial's tensors
            with active.lane.entered():  # a trial that is scoring puts its weights back
                active.events.close()
            self._free_lanes.append(active.lane)

    def advance(self, seconds: float) -> list[Event]:
        """Train until there is news, or for this long. If it raises, the process must be replaced."""
        deadline, events = time.monotonic() + seconds, list[Event]()
        self._clock.share_among(len(self._active))
        with kernels_allowed(self._shared.context.spec.kernels == "auto"):
            while self._active and not events and time.monotonic() < deadline:
                ready = [active for active in self._active.values() if not active.ready or active.ready()]
                if ready:
                    events = self._turn(min(ready, key=lambda active: active.host_seconds))
                else:
                    time.sleep(NAP_SECONDS)
        self._clock.share_among(0)
        return events

    def require_progress(self, seconds: float) -> None:
        """A stream that hangs holds up no other, so it would not be noticed from outside."""
        waiting = (active for active in self._active.values() if active.ready and not active.ready())
        if any(time.monotonic() - active.last_turn > seconds for active in waiting):
            raise RunFailed(f"timed out: no step for {seconds:g} s")

    def close(self) -> None:
        """Nothing is written after this."""
        self._shared.helpers.shutdown()
        for trial in list(self._active):
            self.leave(trial)

    def _turn(self, active: _ActiveTrial) -> list[Event]:
        events, started = list[Event](), time.monotonic()
        try:
            with active.entered(), diverted(lambda text: events.append(Event(active.trial, "notice", message=text))):
                active.ready = None
                for item in active.events:
                    if isinstance(item, Event):
                        events.append(item)
                    elif item and not item():
                        active.ready = item
                    if events or active.ready or time.monotonic() - started > TURN_SECONDS:
                        break
        except bdb.BdbQuit:  # the user has left the debugger
            raise
        except Exception as error:
            traceback.print_exc()
            events.append(failure(active.trial, error))
        active.last_turn = time.monotonic()
        active.host_seconds += active.last_turn - started
        if events and events[-1].is_last:
            self.leave(active.trial)  # after a CUDA error, which any trial may have caused, this raises
        return events
