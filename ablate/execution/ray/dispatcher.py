"""The actor between Tune's thin trials and the workers. It keeps the workers alive, and feeds them from one queue.

A task that waits here starts as soon as any worker has room, whatever the driver is busy with.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray

from ablate.execution.events import Event, FailureKind
from ablate.execution.ray.remote import RemoteWorker, WorkerSetup
from ablate.execution.workers.placement import place

ALERT_SECONDS, FULL_SECONDS = 0.05, 1.0  # between two calls to a worker that has room, and to one that has none
IDLE_SECONDS = 60  # after which a worker gives its card or its CPUs back
STARTS = 3  # in a row that fail, after which the others go on without that worker


@dataclass(frozen=True)
class Submission:
    number: int  # each attempt at a trial has its own
    trial: int
    load: float
    work: Any  # a reference to the task and its resources


@dataclass(eq=False)
class _Job:
    submission: Submission
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)


@dataclass(eq=False)
class _WorkerSlot:
    """A worker's place. Its process is replaced if it dies."""

    is_ready: bool = False
    failed_starts: int = 0
    jobs: dict[int, _Job] = field(default_factory=dict)  # by trial
    joining: dict[int, Any] = field(default_factory=dict)
    leaving: list[int] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def load(self) -> float:
        return sum(job.submission.load for job in self.jobs.values())


class Dispatcher:
    def __init__(self) -> None:
        self._setup: asyncio.Future[WorkerSetup] = asyncio.Future()
        self._slots: dict[_WorkerSlot, asyncio.Task[None]] = {}
        self._needs: dict[str, int] = {}
        self._wanted = self._room = self._broken = 0  # workers
        self._jobs: dict[int, _Job] = {}  # by the submission's number
        self._waiting: list[_Job] = []

    async def configure(self, setup: WorkerSetup) -> None:
        self._setup.set_result(setup)

    async def scale(self, needs: dict[str, int], workers: int, room: int) -> None:
        """Start so many workers, of which the machines hold `room`. Any more show an autoscaler the demand."""
        if needs != self._needs:  # those that were started on a guess, before the study was planned
            for serving in self._slots.values():
                serving.cancel()
            self._slots, self._needs, self._wanted = {}, needs, 0
        self._wanted, self._room = max(self._wanted, workers), room
        self._grow(workers)

    def _grow(self, workers: int) -> None:
        while len(self._slots) < max(min(workers, self._wanted - self._broken), 1):
            slot = _WorkerSlot()
            self._slots[slot] = asyncio.create_task(self._serve(slot))
        self._assign()

    async def follow(self, submission: Submission) -> list[Event]:
        """The task's next events. The first call puts it in line."""
        if not (job := self._jobs.get(submission.number)):
            job = self._jobs[submission.number] = _Job(submission)
            self._waiting.append(job)
            self._grow(len(self._jobs))
        first = await job.events.get()
        return [first, *(job.events.get_nowait() for _ in range(job.events.qsize()))]

    async def release(self, number: int) -> None:
        if not (job := self._jobs.pop(number, None)):
            return
        self._waiting = [other for other in self._waiting if other is not job]
        for slot in self._slots:
            if slot.jobs.get(trial := job.submission.trial) is job:
                del slot.jobs[trial]
                slot.joining.pop(trial, None)
                slot.leaving.append(trial)
                slot.has_news.set()
        self._assign()

    def _assign(self) -> None:
        # Tasks are left for the workers that are still starting, or the first card would take them all.
        ready = [slot for slot in self._slots if slot.is_ready]
        starting = max(min(len(self._slots), self._room - self._broken) - len(ready), 0)
        places = place((job.submission.load for job in self._waiting), [slot.load for slot in ready] + [0] * starting)
        for job, at in list(zip(self._waiting, places, strict=False)):
            if at < len(ready):
                self._waiting.remove(job)
                slot, trial = ready[at], job.submission.trial
                slot.jobs[trial], slot.joining[trial] = job, job.submission.work
                slot.has_news.set()

    async def _serve(self, slot: _WorkerSlot) -> None:
        while slot in self._slots:
            actor: Any = ray.remote(RemoteWorker).options(**self._needs).remote()
            try:
                await actor.warm_up.remote()
                setup = await asyncio.shield(self._setup)
                slot.is_ready, slot.failed_starts = True, 0
                await self._feed(slot, actor, setup)
                del self._slots[slot]
            except TimeoutError:
                self._vacate(slot, "crashed", f"timed out: no step for {setup.hang_timeout:g} s")
            except ray.exceptions.OutOfMemoryError:
                self._vacate(slot, "out_of_memory", "the node ran out of memory")
            except ray.exceptions.RayTaskError as error:
                self._vacate(slot, "crashed", (str(error.cause).strip() or repr(error.cause)).splitlines()[0])
            except ray.exceptions.RayError:
                self._vacate(slot, "crashed", "its worker process or node died")
            finally:
                ray.kill(actor)

    async def _feed(self, slot: _WorkerSlot, actor: Any, setup: WorkerSetup) -> None:
        """Until it has long been idle, and is not the last."""
        while True:
            self._assign()
            if slot.leaving or slot.joining:
                leaving, joining, slot.leaving, slot.joining = slot.leaving, slot.joining, [], {}
                self._pass_on(slot, await actor.change.remote(setup, leaving, joining))
            elif slot.jobs:
                has_room = place([min(job.submission.load for job in slot.jobs.values())], [slot.load])
                seconds = ALERT_SECONDS if has_room else FULL_SECONDS
                async with asyncio.timeout(seconds + setup.hang_timeout):
                    self._pass_on(slot, await actor.advance.remote(seconds, setup.hang_timeout))
            else:
                slot.has_news.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(IDLE_SECONDS):
                        await slot.has_news.wait()
                if not slot.has_news.is_set() and any(other.is_ready for other in self._slots if other is not slot):
                    return

    @staticmethod
    def _pass_on(slot: _WorkerSlot, events: list[Event]) -> None:
        for event in events:
            if event.trial in slot.jobs and event.trial not in slot.joining:  # or else of a task that was released
                slot.jobs[event.trial].events.put_nowait(event)
                if event.is_last:
                    del slot.jobs[event.trial]

    def _vacate(self, slot: _WorkerSlot, kind: FailureKind, message: str) -> None:
        """After its process has gone. Tasks that it had not yet been given go back in line."""
        self._waiting[:0] = [slot.jobs.pop(trial) for trial in slot.joining]
        for trial, job in slot.jobs.items():
            is_shared = kind == "crashed" and len(slot.jobs) > 1
            job.events.put_nowait(Event(trial, "lost" if is_shared else kind, message=message))
        slot.failed_starts += not slot.is_ready
        if slot.failed_starts >= STARTS:
            self._give_up(slot, f"a worker cannot start: {message}")
        slot.is_ready, slot.jobs, slot.joining, slot.leaving = False, {}, {}, []
        self._assign()

    def _give_up(self, slot: _WorkerSlot, reason: str) -> None:
        """The last one keeps trying, and fails a task each time, or the study would wait for ever."""
        if len(self._slots) > 1:
            del self._slots[slot]
            self._broken += 1
            for job in self._jobs.values():
                job.events.put_nowait(
                    Event(job.submission.trial, "notice", message=f"Going on with fewer workers, as {reason}")
                )
        elif self._waiting:
            job = self._waiting.pop(0)
            job.events.put_nowait(Event(job.submission.trial, "crashed", message=reason))
