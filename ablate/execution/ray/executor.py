"""Running tasks as Ray Tune's trials, on a private local Ray or on a cluster."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ablate.console import notify
from ablate.errors import RunFailed
from ablate.execution.events import FAILURES, Event
from ablate.execution.executor import Executor, LaunchContext
from ablate.execution.ray.cluster import inspect_nodes, live_machines
from ablate.execution.ray.dispatcher import Dispatcher, Submission
from ablate.execution.ray.remote import WorkerSetup
from ablate.execution.ray.scratch import temporary_folder
from ablate.execution.ray.session import Session, cluster_address, joined_ray, starting_ray
from ablate.execution.resources import Resources, worker_count
from ablate.study.sections import ResourcesSpec
from ablate.usercode.plugins import registered_by_the_program

if TYPE_CHECKING:
    from ablate.execution.ray.tuner import SteppedTuner
    from ablate.schedulers.scheduler import Task
    from ablate.study.study import Study

RECOUNT_SECONDS = 5
EARLY_CPU_WORKERS = 2  # before the study is planned, it is not known how many it can use or the memory can hold


class RayExecutor(Executor):
    trains_elsewhere = True

    def __init__(self, address: str | None) -> None:
        self._address = cluster_address(address)
        self.on_cluster = bool(self._address)
        if not self.on_cluster:
            temporary_folder()  # so that an unusable one is named before the data is read
        self._held = ExitStack()
        self._early: Session | None = None
        self._dispatcher: Any = None
        self._tuner: SteppedTuner | None = None
        self._submissions: dict[int, Submission] = {}  # by trial
        self._numbers = count()
        self._room, self._counted = 0, -math.inf

    @contextmanager
    def warming_up(self, spec: ResourcesSpec) -> Iterator[None]:
        with self._held:
            if not self.on_cluster:
                self._early = self._held.enter_context(starting_ray(None, lambda: self._start_workers(spec)))
            yield

    def _start_workers(self, spec: ResourcesSpec) -> None:
        """Those that the study most likely needs."""
        if spec.processes > 1:
            return
        machines = list(live_machines().values())
        guess = Resources(threads=spec.cpus_per_trial, gpus=int(bool(machines[0].gpus and spec.gpus_per_trial)))
        room = worker_count(guess, machines)
        self._scale(guess, min(room if guess.gpus else EARLY_CPU_WORKERS, room, spec.max_concurrent or room), room)

    @contextmanager
    def started(self, context: LaunchContext, study: Study, logs: Path) -> Iterator[None]:
        with self._held:
            self._session = session = self._connected(logs / "ray")
            shared = ray.put(context)
            if self.on_cluster:
                self.machines = inspect_nodes(shared, context.storage, study.plugins)
            if session.dashboard:
                self.dashboard = session.dashboard
                self.greeting = f"Ray dashboard: {session.dashboard}\n  for its token, run: {session.token_command}"
            self._storage, registered = context.storage, ray.put(registered_by_the_program())
            self._setup = WorkerSetup(shared, ray.put(study.plugins), registered, context.spec.hang_timeout)
            try:
                yield
            finally:
                if self._tuner:
                    self._tuner.close()
                if self._dispatcher:  # with its workers, which in a Ray of the user's would keep their cards
                    ray.kill(self._dispatcher)

    def _connected(self, logs: Path) -> Session:
        import torch

        if self._address:
            return self._held.enter_context(joined_ray(self._address))
        if torch.cuda.device_count() > (machine := self.machines[0]).gpus:
            notify("torch sees a GPU and cannot use it. Is the driver older than this build of torch needs?")
        session = self._early or self._held.enter_context(starting_ray(machine))
        session.logs = logs
        session.wait()
        if self._early and ray.cluster_resources().get("GPU", 0) != machine.gpus:  # torch's count is what holds
            self._held.close()
            self._early = self._dispatcher = None
            return self._connected(logs)
        return session

    def capacity(self, typical: Resources) -> int:
        if time.monotonic() - self._counted > RECOUNT_SECONDS:  # nodes come and go
            self._room, self._counted = worker_count(typical, list(live_machines().values())), time.monotonic()
        if typical.processes > 1:
            return max(self._room // typical.processes, 1)
        return self._room * typical.crowd + 1  # one waits in line, for the next worker that has room

    def submit(self, task: Task, resources: Resources) -> None:
        from ablate.execution.ray.tuner import SteppedTuner  # Tune takes a second to import

        record, is_parallel = task.record, resources.processes > 1
        submission = Submission(next(self._numbers), record.trial, resources.load, ray.put((task, resources)))
        self._submissions[record.trial] = submission
        if not is_parallel:  # Ray Train reserves the processes of a data-parallel trial itself
            self._scale(resources, min(len(self._submissions), self._room + self.on_cluster), self._room)
        if not self._tuner:
            self._tuner = SteppedTuner(self._storage, reuse_actors=not is_parallel)
            if not is_parallel:
                self._dispatcher.configure.remote(self._setup)
        route = ray.put((self._setup, None if is_parallel else self._dispatcher, submission))
        self._tuner.submit({"trial": record.trial, "name": record.name, "epoch": len(record.curve) + 1, "route": route})

    def _scale(self, resources: Resources, workers: int, room: int) -> None:
        if not self._dispatcher:  # on the driver's node, which the launch cannot outlive anyway
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": here, "max_concurrency": 100_000}
            self._dispatcher = ray.remote(Dispatcher).options(**options).remote()
        self._dispatcher.scale.remote({"num_cpus": resources.cpus, "num_gpus": resources.gpus}, workers, room)

    def poll(self) -> Event | None:
        assert self._tuner
        if event := self._tuner.step():
            self._session.had_failure |= event.kind in FAILURES
            if event.kind == "lost" and self._dispatcher:
                try:
                    ray.get(self._dispatcher.__ray_ready__.remote())
                except ray.exceptions.RayActorError:  # every later trial would be lost too
                    raise RunFailed("the process that hands trials to the workers has died") from None
        return event

    def release(self, trial: int) -> None:
        assert self._tuner
        self._tuner.release(trial)
        submission = self._submissions.pop(trial)
        if self._dispatcher:
            self._dispatcher.release.remote(submission.number)
