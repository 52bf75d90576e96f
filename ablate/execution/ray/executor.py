"""Running tasks as Ray Tune's trials, on a private local Ray or on a cluster."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
import torch
from ray.tune.experiment import Trial

from ablate.console import notify
from ablate.execution.executor import FAILURES, Context, Event, Executor
from ablate.execution.ray.cluster import inspect_nodes, live_machines
from ablate.execution.ray.remote import Setup
from ablate.execution.ray.scratch import temporary_folder
from ablate.execution.ray.session import cluster_address, ray_session
from ablate.execution.ray.tuner import SteppedTuner
from ablate.execution.resources import Resources, leaves_cards_unfilled, slots, this_machine
from ablate.schedulers.scheduler import Task
from ablate.study.plugins import registered_by_the_program
from ablate.study.study import Study

RECOUNT_SECONDS = 5


class RayExecutor(Executor):
    def __init__(self, address: str | None) -> None:
        self._address = cluster_address(address)
        self.on_cluster = bool(self._address)
        if not self.on_cluster:
            temporary_folder()  # so that an unusable one is named before the data is read
        self.machines = [this_machine()]
        self._tuner: SteppedTuner | None = None
        self._silent: dict[int, float] = {}  # seconds since each task's last event, once it has had one
        self._timed_out: set[int] = set()
        self._polled, self._room, self._counted = time.monotonic(), 0, -math.inf

    @contextmanager
    def started(self, context: Context, study: Study, logs: Path) -> Iterator[None]:
        if not self.on_cluster and torch.cuda.device_count() > self.machines[0].gpus:
            notify("torch sees a GPU and cannot use it. Is the driver older than this build of torch needs?")
        with ray_session(self._address, self.machines[0], _shared_bytes(context), logs / "ray") as session:
            self._session = session
            shared = ray.put(context)
            if self.on_cluster:
                self.machines = inspect_nodes(shared, context.storage, study.plugins)
            if session.dashboard:
                self.dashboard = session.dashboard
                self.greeting = f"Ray dashboard: {session.dashboard}\n  for its token, run: {session.token_command}"
            self._storage, self._hang_timeout = context.storage, study.spec.resources.hang_timeout
            self._setup = Setup(
                context=shared,
                plugins=study.plugins,
                registered=ray.put(registered_by_the_program()),
                cuda=any(machine.gpu_memory for machine in self.machines),
                heartbeat_seconds=min(10.0, self._hang_timeout / 4),
            )
            try:
                yield
            finally:
                if self._tuner:
                    self._tuner.close()

    def capacity(self, typical: Resources) -> int:
        if time.monotonic() - self._counted > RECOUNT_SECONDS:  # nodes come and go
            machines = list(live_machines().values())
            # One task more waits in line: the next free actor goes straight to it, and an autoscaler sees demand.
            # Not where tasks get shares of several sizes: its own must be the one that comes free.
            waits = typical.processes == 1 and not leaves_cards_unfilled(typical, machines)
            self._room = max(slots(typical, machines) + waits, 1)
            self._counted = time.monotonic()
        return self._room

    def submit(self, task: Task, resources: Resources) -> None:
        self._tuner = self._tuner or SteppedTuner(self._storage, reuse_actors=resources.processes == 1)
        # Ray Train reserves the processes of a data-parallel trial itself.
        bundle = {"CPU": resources.cpus, "GPU": resources.gpus} if resources.processes == 1 else {"memory": 1_000_000}
        shipped = ray.put((self._setup, task, resources))
        self._tuner.submit({"trial": task.record.trial, "name": task.record.name, "bundle": bundle, "task": shipped})

    def poll(self) -> Event | None:
        assert self._tuner
        self._end_the_silent(self._tuner)
        if isinstance(heard := self._tuner.step(), Trial):
            heard = self._death(heard)
        if heard:
            self._silent[heard.trial] = 0.0
            self._session.had_failure |= heard.kind in FAILURES
        return heard

    def release(self, trial: int) -> None:
        assert self._tuner
        self._tuner.release(trial)
        self._silent.pop(trial, None)
        self._timed_out.discard(trial)

    def _end_the_silent(self, tuner: SteppedTuner) -> None:
        # Time in which the driver was busy, and so not listening, does not count against a worker.
        now = time.monotonic()
        waited, self._polled = min(now - self._polled, 1.0), now
        for trial in self._silent.keys() - self._timed_out:
            self._silent[trial] += waited
            if self._silent[trial] > self._hang_timeout:
                self._timed_out.add(trial)
                tuner.kill(trial)

    def _death(self, dead: Trial) -> Event:
        trial = dead.config["trial"]
        # `get_pickled_error` looks in the storage, which Tune has not yet copied this file to.
        error = ray.cloudpickle.loads(Path(file).read_bytes()) if (file := dead.pickled_error_file) else None
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return Event(trial, "out_of_memory", message="the node ran out of memory")
        if trial in self._timed_out:
            return Event(trial, "crashed", message=f"timed out: no step for {self._hang_timeout:g} s")
        if isinstance(error, ray.exceptions.RayTaskError):
            return Event(trial, "crashed", message=str(error).strip().splitlines()[-1])
        return Event(trial, "crashed", message="its worker process or node died")


def _shared_bytes(context: Context) -> int:
    splits = [split for split in (context.dataset.train, context.dataset.val, context.test) if split is not None]
    weights = sum(tensor.nbytes for state in context.pretrained.values() for tensor in state.values())
    return weights + sum(split.images.nbytes + 24 * len(split) for split in splits)
