"""One launch: start the executor, and train what the scheduler asks for."""

import platform
import time
from dataclasses import dataclass
from importlib.metadata import distributions

from ablate.console import notify
from ablate.errors import RunFailed
from ablate.execution.environment import environment, without_instance_roles
from ablate.execution.executor import Executor, LaunchContext, TrialData
from ablate.execution.loggers.feed import logging_to
from ablate.execution.loop import Loop
from ablate.execution.outputs import DerivedFiles, WriteReport
from ablate.execution.progress import HeartbeatWriter, ProgressDisplay, Tracker
from ablate.execution.resources import ResourcePolicy, policy_for, slots
from ablate.execution.storage import CheckpointStorage, open_storage
from ablate.formatting import counted
from ablate.plan.datasets import OpenData
from ablate.schedulers.scheduler import Scheduler
from ablate.store.records import LaunchRecord
from ablate.store.writer import RunWriter
from ablate.study.study import Study

LIBRARIES = ("ablate", "torch", "torchvision", "timm", "ray", "optuna", "numpy")


@dataclass(frozen=True)
class Launch:
    data: list[OpenData]
    executor: Executor
    write_report: WriteReport
    is_confirmation: bool = False

    @property
    def study(self) -> Study:
        """For all that its data sets have in common."""
        return self.data[0].study

    def policy(self, scheduler: Scheduler | None = None) -> ResourcePolicy:
        """Raises if a trial asks for more than there is."""
        expected = scheduler.expected if scheduler else ()
        return policy_for(self.study, self.executor.machines, [each.dataset for each in self.data], expected)

    def train(self, store: RunWriter, scheduler: Scheduler) -> None:
        """All that is left. The executor is not started if nothing is."""
        tracker = Tracker(scheduler.total, scheduler.trials(), self.study.spec.search)
        before = tracker.standing()
        heartbeat = HeartbeatWriter(store.folder, tracker.standing, self.is_confirmation)
        with (
            environment({} if self.executor.on_cluster else without_instance_roles()),
            DerivedFiles(store, self.write_report) as outputs,
            logging_to(self.study.spec.logging, store),
            heartbeat,
        ):
            storage = open_storage(self.study, store)
            storage.keep_only(store.records.values())  # a checkpoint with no record may be of other data or code
            try:
                if not scheduler.has_work():
                    return notify(
                        f"All {before.done:,} trials are done already." if before.done > 1 else "It is done already."
                    )
                if lost := sum(record.was_complete and not record.ended for record in scheduler.trials()):
                    has_tests = any(each.other_tests for each in self.data)
                    why = "a new test set, or lost files" if has_tests else "weights or predictions that were lost"
                    notify(f"Training {counted(lost, 'trial')} again, for {why}.")
                if before.done:
                    count = before.count if before.budget else f"{before.done} of {scheduler.total} trials are done"
                    notify(f"Resuming: {count}.")
                self._run_loop(store, scheduler, storage, outputs, heartbeat, tracker)
            except RunFailed as error:
                advice = "No finished trial is lost: fix this, and the same command carries on."
                raise RunFailed(f"{error}\n{advice}") from error
            finally:
                storage.keep_only(store.records.values())

    def _run_loop(
        self,
        store: RunWriter,
        scheduler: Scheduler,
        storage: CheckpointStorage,
        outputs: DerivedFiles,
        heartbeat: HeartbeatWriter,
        tracker: Tracker,
    ) -> None:
        study, planners = self.study, {each.id: each.planner for each in self.data}
        context = LaunchContext(
            {each.id: TrialData(each.dataset, each.test, tuple(each.other_tests.values())) for each in self.data},
            {name: weights.state for planner in planners.values() for name, weights in planner.weights.items()},
            storage,
            study.metric,
            study.spec.resources,
            {name: teacher for planner in planners.values() for name, teacher in planner.teachers.items()},
        )
        with self.executor.started(context, study, store.folder.logs):
            policy = self.policy(scheduler)
            tracker.slots, tracker.crowd = self._at_once(policy), policy.typical.crowd
            heartbeat.ray_dashboard = self.executor.dashboard
            self._announce(store, policy)
            with ProgressDisplay(tracker, store.manifest.metric) as display:
                loop = Loop(self.executor, scheduler, planners, policy, store, storage, outputs, display)
                loop.run()
        if loop.out_of_time and scheduler.has_work():
            heartbeat.stopped = "Stopped at its time limit"
            notify("The time limit is reached. The same command carries on.")

    def _at_once(self, policy: ResourcePolicy) -> int:
        most = min(slots(policy.typical, self.executor.machines), self.executor.capacity(policy.typical))
        return min(most, policy.spec.max_concurrent or most)

    def _announce(self, store: RunWriter, policy: ResourcePolicy) -> None:
        typical, machines = policy.typical, self.executor.machines
        names = (
            m.device if typical.gpus or not m.gpu_memory else "CPUs" for m in machines if m.gpus or not typical.gpus
        )
        device = ", ".join(dict.fromkeys(names))
        each = counted(typical.processes, "GPU") if typical.gpus else counted(typical.cpus * typical.processes, "CPU")
        sharing = f"up to {typical.crowd} sharing {each}" if typical.crowd > 1 else f"with {each} each"
        notify(f"Training on {device}: {self._at_once(policy)} at a time, {sharing}.")
        if policy.decodes_once:
            notify(f"Each GPU first decodes the {len(policy.dataset.train):,} training images, and keeps them.")
        if self.executor.greeting:
            notify(self.executor.greeting)
        versions = {name: found.version for name in LIBRARIES for found in distributions(name=name)}
        entry = LaunchRecord(
            started=time.time(),
            versions={"python": platform.python_version()} | versions,
            device=device,
            ray_dashboard=self.executor.dashboard,
        )
        store.amend_manifest(launches=[*store.manifest.launches, entry])
