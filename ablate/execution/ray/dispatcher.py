"""The actor between Tune's thin trials and the workers. It keeps the workers alive, and feeds them from one queue.

A task that waits here starts as soon as any worker has room, whatever the driver is busy with.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray

from ablate.execution.events import Event, Failure
from ablate.execution.ray.remote import RemoteWorker, Setup
from ablate.execution.workers.placement import place

ALERT_SECONDS, FULL_SECONDS = 0.05, 1.0  # between two calls to a worker that has room, and to one that has none
IDLE_SECONDS = 60  # after which a worker gives its card or its CPUs back
STARTS = 3  # in a row that fail, after which the others go on without that worker


@dataclass(frozen=True)
class Order:
    number: int  # each attempt at a trial has its own
    trial: int
    load: float
    work: Any  # a reference to the task and its resources


@dataclass(eq=False)
class _Job:
    order: Order
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)


@dataclass(eq=False)
class _Seat:
    """A worker's place. Its process is replaced if it dies."""

    is_ready: bool = False
    failed_starts: int = 0
    jobs: dict[int, _Job] = field(default_factory=dict)  # by trial
    joining: dict[int, Any] = field(default_factory=dict)
    leaving: list[int] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def load(self) -> float:
        return sum(job.order.load for job in self.jobs.values())


class Dispatcher:
    def __init__(self) -> None:
        self._setup: asyncio.Future[Setup] = asyncio.Future()
        self._seats: dict[_Seat, asyncio.Task[None]] = {}
        self._needs: dict[str, int] = {}
        self._wanted = self._room = self._broken = 0  # workers
        self._jobs: dict[int, _Job] = {}  # by the order's number
        self._waiting: list[_Job] = []

    async def configure(self, setup: Setup) -> None:
        self._setup.set_result(setup)

    async def scale(self, needs: dict[str, int], workers: int, room: int) -> None:
        """Start so many workers, of which the machines hold `room`. Any more show an autoscaler the demand."""
        if needs != self._needs:  # those that were started on a guess, before the study was planned
            for serving in self._seats.values():
                serving.cancel()
            self._seats, self._needs, self._wanted = {}, needs, 0
        self._wanted, self._room = max(self._wanted, workers), room
        self._grow(workers)

    def _grow(self, workers: int) -> None:
        while len(self._seats) < max(min(workers, self._wanted - self._broken), 1):
            seat = _Seat()
            self._seats[seat] = asyncio.create_task(self._serve(seat))
        self._assign()

    async def follow(self, order: Order) -> list[Event]:
        """The task's next events. The first call puts it in line."""
        if not (job := self._jobs.get(order.number)):
            job = self._jobs[order.number] = _Job(order)
            self._waiting.append(job)
            self._grow(len(self._jobs))
        first = await job.events.get()
        return [first, *(job.events.get_nowait() for _ in range(job.events.qsize()))]

    async def release(self, number: int) -> None:
        if not (job := self._jobs.pop(number, None)):
            return
        self._waiting = [other for other in self._waiting if other is not job]
        for seat in self._seats:
            if seat.jobs.get(trial := job.order.trial) is job:
                del seat.jobs[trial]
                seat.joining.pop(trial, None)
                seat.leaving.append(trial)
                seat.has_news.set()
        self._assign()

    def _assign(self) -> None:
        # Tasks are left for the workers that are still starting, or the first card would take them all.
        ready = [seat for seat in self._seats if seat.is_ready]
        starting = max(min(len(self._seats), self._room - self._broken) - len(ready), 0)
        places = place((job.order.load for job in self._waiting), [seat.load for seat in ready] + [0] * starting)
        for job, at in list(zip(self._waiting, places, strict=False)):
            if at < len(ready):
                self._waiting.remove(job)
                seat, trial = ready[at], job.order.trial
                seat.jobs[trial], seat.joining[trial] = job, job.order.work
                seat.has_news.set()

    async def _serve(self, seat: _Seat) -> None:
        while seat in self._seats:
            actor: Any = ray.remote(RemoteWorker).options(**self._needs).remote()
            try:
                await actor.warm_up.remote()
                setup = await asyncio.shield(self._setup)
                seat.is_ready, seat.failed_starts = True, 0
                await self._feed(seat, actor, setup)
                del self._seats[seat]
            except TimeoutError:
                self._vacate(seat, "crashed", f"timed out: no step for {setup.hang_timeout:g} s")
            except ray.exceptions.OutOfMemoryError:
                self._vacate(seat, "out_of_memory", "the node ran out of memory")
            except ray.exceptions.RayTaskError as error:
                self._vacate(seat, "crashed", (str(error.cause).strip() or repr(error.cause)).splitlines()[0])
            except ray.exceptions.RayError:
                self._vacate(seat, "crashed", "its worker process or node died")
            finally:
                ray.kill(actor)

    async def _feed(self, seat: _Seat, actor: Any, setup: Setup) -> None:
        """Until it has long been idle, and is not the last."""
        while True:
            self._assign()
            if seat.leaving or seat.joining:
                leaving, joining, seat.leaving, seat.joining = seat.leaving, seat.joining, [], {}
                self._pass_on(seat, await actor.change.remote(setup, leaving, joining))
            elif seat.jobs:
                has_room = place([min(job.order.load for job in seat.jobs.values())], [seat.load])
                seconds = ALERT_SECONDS if has_room else FULL_SECONDS
                async with asyncio.timeout(seconds + setup.hang_timeout):
                    self._pass_on(seat, await actor.advance.remote(seconds, setup.hang_timeout))
            else:
                seat.has_news.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(IDLE_SECONDS):
                        await seat.has_news.wait()
                if not seat.has_news.is_set() and any(other.is_ready for other in self._seats if other is not seat):
                    return

    @staticmethod
    def _pass_on(seat: _Seat, events: list[Event]) -> None:
        for event in events:
            if event.trial in seat.jobs and event.trial not in seat.joining:  # or else of a task that was released
                seat.jobs[event.trial].events.put_nowait(event)
                if event.is_last:
                    del seat.jobs[event.trial]

    def _vacate(self, seat: _Seat, kind: Failure, message: str) -> None:
        """After its process has gone. Tasks that it had not yet been given go back in line."""
        self._waiting[:0] = [seat.jobs.pop(trial) for trial in seat.joining]
        for trial, job in seat.jobs.items():
            is_shared = kind == "crashed" and len(seat.jobs) > 1
            job.events.put_nowait(Event(trial, "lost" if is_shared else kind, message=message))
        seat.failed_starts += not seat.is_ready
        if seat.failed_starts >= STARTS:
            self._give_up(seat, f"a worker cannot start: {message}")
        seat.is_ready, seat.jobs, seat.joining, seat.leaving = False, {}, {}, []
        self._assign()

    def _give_up(self, seat: _Seat, reason: str) -> None:
        """The last one keeps trying, and fails a task each time, or the study would wait for ever."""
        if len(self._seats) > 1:
            del self._seats[seat]
            self._broken += 1
            for job in self._jobs.values():
                job.events.put_nowait(
                    Event(job.order.trial, "notice", message=f"Going on with fewer workers, as {reason}")
                )
        elif self._waiting:
            job = self._waiting.pop(0)
            job.events.put_nowait(Event(job.order.trial, "crashed", message=reason))
