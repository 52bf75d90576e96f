"""The actor between Tune's thin trials and the workers. It keeps the workers alive, and feeds them from one queue.

A task that waits here starts as soon as any worker has room, whatever the driver is busy with.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import ray

from ablate.execution.events import Event, Failure
from ablate.execution.ray.remote import RemoteWorker, Setup
from ablate.execution.workers.placement import place

ALERT_SECONDS, FULL_SECONDS = 0.05, 1.0  # between two calls to a worker that has room, and to one that has none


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
        self._expected = 0
        self._jobs: dict[int, _Job] = {}  # by the order's number
        self._waiting: list[_Job] = []

    async def configure(self, setup: Setup) -> None:
        self._setup.set_result(setup)

    async def scale(self, needs: dict[str, int], workers: int, room: int) -> None:
        """Have at least so many workers, of which the machines hold `room`. Any more show an autoscaler the demand."""
        if needs != self._needs:  # those that were started on a guess, before the study was planned
            for serving in self._seats.values():
                serving.cancel()
            self._seats, self._needs = {}, needs
        self._expected = room
        while len(self._seats) < workers:
            seat = _Seat()
            self._seats[seat] = asyncio.create_task(self._serve(seat))
        self._assign()

    async def follow(self, order: Order) -> list[Event]:
        """The task's next events. The first call puts it in line."""
        if not (job := self._jobs.get(order.number)):
            job = self._jobs[order.number] = _Job(order)
            self._waiting.append(job)
            self._assign()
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
        starting = max(min(len(self._seats), self._expected) - len(ready), 0)
        places = place((job.order.load for job in self._waiting), [seat.load for seat in ready] + [0] * starting)
        for job, at in list(zip(self._waiting, places, strict=False)):
            if at < len(ready):
                self._waiting.remove(job)
                seat, trial = ready[at], job.order.trial
                seat.jobs[trial], seat.joining[trial] = job, job.order.work
                seat.has_news.set()

    async def _serve(self, seat: _Seat) -> None:
        while True:
            actor: Any = ray.remote(RemoteWorker).options(**self._needs).remote()
            try:
                await actor.warm_up.remote()
                await actor.open.remote(setup := await asyncio.shield(self._setup))
                seat.is_ready = True
                await self._feed(seat, actor, setup.hang_timeout)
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

    async def _feed(self, seat: _Seat, actor: Any, hang_timeout: float) -> None:
        while True:
            self._assign()
            if not seat.jobs and not seat.leaving:
                seat.has_news.clear()
                await seat.has_news.wait()
            leaving, joining, seat.leaving, seat.joining = seat.leaving, seat.joining, [], {}
            has_room = place([min((job.order.load for job in seat.jobs.values()), default=0)], [seat.load])
            seconds = ALERT_SECONDS if has_room else FULL_SECONDS
            for event in await asyncio.wait_for(
                actor.advance.remote(leaving, joining, seconds), seconds + hang_timeout
            ):
                if event.trial in seat.jobs and event.trial not in seat.joining:  # or else of a task that was released
                    seat.jobs[event.trial].events.put_nowait(event)
                    if event.is_last:
                        del seat.jobs[event.trial]

    def _vacate(self, seat: _Seat, kind: Failure, message: str) -> None:
        """After its process has gone. Tasks that it had not yet been given go back in line."""
        self._waiting[:0] = [seat.jobs.pop(trial) for trial in seat.joining]
        jobs = list(seat.jobs.values())
        if not seat.is_ready and self._waiting:  # or workers that can never start would leave the study waiting
            jobs, kind = [self._waiting.pop(0)], "lost"
        for job in jobs:
            is_shared = kind == "crashed" and len(jobs) > 1
            job.events.put_nowait(Event(job.order.trial, "lost" if is_shared else kind, message=message))
        seat.is_ready, seat.jobs, seat.joining, seat.leaving = False, {}, {}, []
        self._assign()
