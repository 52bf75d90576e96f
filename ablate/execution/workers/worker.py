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
from ablate.execution.executor import Context
from ablate.execution.resources import Resources
from ablate.execution.workers.trial import Events, Shared, Trial
from ablate.models.kernels import kernels_allowed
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
class _Tenant:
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
    def __init__(self, context: Context, rank: int = 0) -> None:
        self._clock = SharedClock()
        self._shared = Shared(context, rank, self._clock)
        self._tenants: dict[int, _Tenant] = {}
        self._free_lanes: list[Lane] = []

    def join(self, task: Task, resources: Resources) -> None:
        """The first loads the data, which on a card can take longer than a hang may."""
        on_gpu = resources.gpus and torch.cuda.is_available()  # Ray's GPUs may be only logical
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        configure_process(resources.threads)
        self._shared.batches(device, resources)
        lane = self._free_lanes.pop() if self._free_lanes else new_lane(device)
        events, record = Trial(task, resources, device, lane, self._shared).events(), task.record
        least = min((tenant.host_seconds for tenant in self._tenants.values()), default=0.0)
        self._tenants[record.trial] = _Tenant(record.trial, events, device, lane, record.train["precision"], least)

    def leave(self, trial: int) -> None:
        """Raises if the device can no longer be used."""
        if tenant := self._tenants.pop(trial, None):
            tenant.lane.clear()  # first, as queued work may still use the trial's tensors
            tenant.events.close()
            self._free_lanes.append(tenant.lane)

    def advance(self, seconds: float) -> list[Event]:
        """Train until there is news, or for this long. If it raises, the process must be replaced."""
        deadline, events = time.monotonic() + seconds, list[Event]()
        self._clock.share_among(len(self._tenants))
        with kernels_allowed(self._shared.context.spec.kernels == "auto"):
            while self._tenants and not events and time.monotonic() < deadline:
                ready = [tenant for tenant in self._tenants.values() if not tenant.ready or tenant.ready()]
                if ready:
                    events = self._turn(min(ready, key=lambda tenant: tenant.host_seconds))
                else:
                    time.sleep(NAP_SECONDS)
        self._clock.share_among(0)
        return events

    def require_progress(self, seconds: float) -> None:
        """A stream that hangs holds up no other, so it would not be noticed from outside."""
        waiting = (tenant for tenant in self._tenants.values() if tenant.ready and not tenant.ready())
        if any(time.monotonic() - tenant.last_turn > seconds for tenant in waiting):
            raise RunFailed(f"timed out: no step for {seconds:g} s")

    def close(self) -> None:
        """Nothing is written after this."""
        self._shared.helpers.shutdown()
        for trial in list(self._tenants):
            self.leave(trial)

    def _turn(self, tenant: _Tenant) -> list[Event]:
        events, started = list[Event](), time.monotonic()
        try:
            with tenant.entered(), diverted(lambda text: events.append(Event(tenant.trial, "notice", message=text))):
                tenant.ready = None
                for item in tenant.events:
                    if isinstance(item, Event):
                        events.append(item)
                    elif item and not item():
                        tenant.ready = item
                    if events or tenant.ready or time.monotonic() - started > TURN_SECONDS:
                        break
        except bdb.BdbQuit:  # the user has left the debugger
            raise
        except Exception as error:
            traceback.print_exc()
            events.append(failure(tenant.trial, error))
        tenant.last_turn = time.monotonic()
        tenant.host_seconds += tenant.last_turn - started
        if events and events[-1].is_last:
            self.leave(tenant.trial)  # after a CUDA error, which any trial may have caused, this raises
        return events
