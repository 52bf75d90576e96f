"""The one loop: tasks from a scheduler go to an executor, and its events become records."""

import math
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ablate.console import notify
from ablate.errors import RunFailed, StorageError
from ablate.execution.background import BackgroundCalls, Result
from ablate.execution.events import Event
from ablate.execution.executor import Executor
from ablate.execution.outputs import DerivedFiles
from ablate.execution.progress import ProgressDisplay
from ablate.execution.resources import ResourcePolicy, Resources, host_bytes, why_it_cannot_fit, with_more_room
from ablate.execution.storage import CheckpointStorage, DamagedFile, checkpoint_name, predictions_name, weights_name
from ablate.plan.candidate import Candidate
from ablate.plan.code_changes import code_of
from ablate.plan.planner import Planner
from ablate.schedulers.scheduler import Scheduler, Task
from ablate.store.files import write_atomically
from ablate.store.integrity import digests
from ablate.store.records import Signature, Status, TrialRecord
from ablate.store.writer import RunWriter
from ablate.training.signature import difference
from ablate.usercode.fingerprint import Fingerprint

ALIKE_FAILURES = 4
PATIENCE_SECONDS = 0.03  # for picks, after which the loop hears events again


@dataclass
class _Attempt:
    """What the loop remembers of a task between its events."""

    task: Task  # with the trial's latest record
    candidate: Candidate
    resources: Resources
    code: Fingerprint | None
    crashes: int = 0  # since the last new epoch, as are the losses
    losses: int = 0


@dataclass(frozen=True)
class _Reaction:
    """The scheduler's, to the end of a task."""

    stopped: list[TrialRecord]
    plan: dict[str, Any]
    total: int


class Loop:
    """While trials train elsewhere, the scheduler and the planner have a thread of their own. Only what goes
    through `_ask` touches them, so a slow pick holds up no record."""

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        planners: Mapping[str | None, Planner],  # by data set
        policy: ResourcePolicy,
        store: RunWriter,
        storage: CheckpointStorage,
        outputs: DerivedFiles,
        display: ProgressDisplay,
    ) -> None:
        self._executor, self._scheduler, self._planners, self._policy = executor, scheduler, planners, policy
        self._store, self._storage, self._outputs, self._display = store, storage, outputs, display
        search = next(iter(planners.values())).study.spec.search
        self._time_limit = (search and search.time_limit) or math.inf
        self._deadline = math.inf  # until the first trial starts
        self._running: dict[int, _Attempt] = {}
        self._waiting: deque[_Attempt] = deque()  # picked, or to be retried
        self._calls = BackgroundCalls()
        self._is_picking = self._has_no_task = self._have_ended_unalike = False
        self._notify_once = cache(notify)
        self._signatures = {r.key: r.signature for r in store.records.values() if r.signature and r.has_result}

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def run(self) -> None:
        with closing(self._calls):
            while True:
                self._fill()
                if not self._running:
                    return
                if (event := self._executor.poll()) and self._is_last(self._running[event.trial], event):
                    del self._running[event.trial]
                    self._executor.release(event.trial)
                self._outputs.refresh_now_and_then()

    def _ask(self, question: Callable[[], Result], then: Callable[[Result], None]) -> None:
        # A pick may build models, and would disturb the generators of a trial in this process.
        self._calls.call(question, then, wait=not (self._running and self._executor.trains_elsewhere))

    def _fill(self) -> None:
        """Submit tasks while there is room. One is picked at a time, since the next may need all of a card."""
        patience = time.monotonic() + PATIENCE_SECONDS
        while True:
            self._calls.deliver(patience if self._running else None)
            if not self._has_room(self._policy.typical):
                return
            if self._waiting:
                if not self._fits(self._waiting[0]):
                    return
                attempt = self._waiting.popleft()
                self._running[attempt.task.record.trial] = attempt
                self._executor.submit(attempt.task, attempt.resources)
            elif self._is_picking or self._has_no_task or self.out_of_time:
                return
            else:
                self._is_picking = True
                self._ask(self._pick, self._picked)

    def _has_room(self, resources: Resources) -> bool:
        typical, most = self._policy.typical, self._policy.spec.max_concurrent or math.inf
        load = resources.load + sum(attempt.resources.load for attempt in self._running.values())
        return len(self._running) < most and load <= self._executor.capacity(typical) * typical.load + 1e-9

    def _fits(self, attempt: _Attempt) -> bool:
        if not self._running:
            return True
        held = [*self._running.values(), attempt]
        if not self._policy.holds(sum(host_bytes(each.candidate, each.resources) for each in held)):
            self._notify_once("Fewer trials run at a time than the workers could take, so that they fit in memory.")
            return False
        return self._has_room(attempt.resources)

    def _pick(self) -> tuple[_Attempt | None, int]:
        if not (task := self._scheduler.next_task()):
            return None, self._scheduler.total
        planner = self._planners[task.record.dataset]
        candidate, code = planner.recorded(task.record), code_of(planner, task.record)
        return _Attempt(task, candidate, self._policy.resources_for(candidate), code), self._scheduler.total

    def _picked(self, pick: tuple[_Attempt | None, int]) -> None:
        attempt, self._display.tracker.total = pick
        self._is_picking, self._has_no_task = False, attempt is None
        if not attempt:
            return
        if reason := why_it_cannot_fit(self._policy.spec, self._policy.machines, attempt.candidate):
            self._end(attempt, "failed", reason=reason)  # the start checked only a sample
            return
        if (passes := attempt.resources.micro_batches) > 1:
            notify(f"To fit in memory, {attempt.task.record.name} trains each batch in {passes} passes.")
        self._waiting.append(attempt)

    def _tell(self, record: TrialRecord) -> _Reaction:
        scheduler = self._scheduler
        scheduler.observe(record)
        given_up = scheduler.given_up() if record.status == "paused" else []
        stopped = [_ended(paused, "stopped", reason=why, scores=paused.curve[-1].scores) for paused, why in given_up]
        for each in stopped:  # at once, or the next pick could take one up
            scheduler.observe(each)
        if record.status == "failed" and not self._have_ended_unalike:
            self._give_up_if_all_fail_alike(record)
        return _Reaction(stopped, scheduler.plan(), scheduler.total)

    def _give_up_if_all_fail_alike(self, last: TrialRecord) -> None:
        trials = self._scheduler.trials()
        ended = [record for record in trials if record.ended]
        causes = {(record.status, re.sub(r"\d+", "", record.reason or "")) for record in ended}
        self._have_ended_unalike = len(causes) > 1  # for good, so later failures need not go through all the trials
        # An epoch of a trial that is still running shows that not all of them fail.
        others = (self._store.records.get(record.trial, record) for record in trials if not record.ended)
        models = {(record.key, record.seed) for record in ended}  # one model's folds all fail for its own fault
        if len(models) >= ALIKE_FAILURES and len(causes) == 1 and not any(record.curve for record in others):
            raise RunFailed(f"the first {len(ended)} trials all failed alike, so the study stops:\n  {last.reason}")

    def _task_is_over(self, record: TrialRecord) -> None:
        def react(reaction: _Reaction) -> None:
            self._has_no_task, self._display.tracker.total = False, reaction.total
            for stopped in reaction.stopped:
                self._save_ended(stopped)
            self._store.amend_manifest(**reaction.plan)
            for each in (record, *reaction.stopped):
                self._display.ended(each)

        self._ask(lambda: self._tell(record), react)

    def _is_last(self, attempt: _Attempt, event: Event) -> bool:
        """Act on an event, and say whether the attempt is over."""
        record, curve = attempt.task.record, event.curve
        match event.kind:
            case "started":
                if self.out_of_time and record.trial not in self._store.records:
                    return True
                self._deadline = min(self._deadline, time.monotonic() + self._time_limit)
                self._update(attempt, status="running", device=event.device, code=attempt.code)
            case "built":
                assert event.signature
                self._require_same_network(record, event.signature)
                self._update(attempt, signature=event.signature)
            case "notice":
                self._notify_once(event.message)
            case "epoch" if len(curve) > len(record.curve):  # or else it is catching up from an earlier checkpoint
                attempt.crashes = attempt.losses = 0
                self._ask(partial(self._scheduler.hear_epoch, self._update(attempt, curve=curve)), lambda _: None)
            case "paused":
                self._task_is_over(self._update(attempt, status="paused", curve=curve))
                return True
            case "complete":
                folder = self._store.folder
                if record.phase == "main" and not self._keep(weights_name(record), folder.weights_file(record.trial)):
                    return self._crashed(attempt, "its weights did not arrive whole")
                if not self._keep(predictions_name(record), folder.predictions.trial_file(record.trial)):
                    return self._crashed(attempt, "its predictions did not arrive whole")
                results = {
                    "scores": curve[-1].scores,
                    "test_scores": event.test_scores,
                    "other_test_scores": event.other_test_scores,
                }
                return self._end(attempt, "complete", curve=curve, files=digests(folder, record), **results)
            case "diverged":
                return self._end(attempt, "diverged", curve=curve, reason=event.message)
            case "out_of_memory":
                return self._out_of_memory(attempt, event.message)
            case "crashed":
                return self._crashed(attempt, event.message)
            case "lost":
                return self._lost(attempt, event.message)
            case "storage_failed":
                raise StorageError(event.message)
        return False

    def _require_same_network(self, record: TrialRecord, signature: Signature) -> None:
        """The driver has checked its own copy of the code. A worker imports installed modules for itself."""
        if part := difference(self._signatures.setdefault(record.key, signature), signature):
            raise RunFailed(
                f"{record.arm or record.name} is now another network than in its earlier trials: its {part} differ. "
                "Was a module edited after this program imported it, or does a node have another version?"
            )

    def _crashed(self, attempt: _Attempt, reason: str) -> bool:
        attempt.crashes += 1
        if attempt.crashes > (retries := self._policy.spec.retries):
            return self._end(attempt, "failed", reason=reason)
        notify(f"{attempt.task.record.name} crashed, and is retried ({attempt.crashes} of {retries}): {reason}")
        self._waiting.appendleft(attempt)
        return True

    def _lost(self, attempt: _Attempt, reason: str) -> bool:
        """Any of a worker's trials may have brought it down. One that is lost again at the same epoch goes on alone,
        where a crash is its own."""
        attempt.losses += 1
        if attempt.losses > 1 and attempt.resources.crowd == 1:
            return self._crashed(attempt, reason)
        if attempt.losses > 1:
            attempt.resources = replace(attempt.resources, crowd=1)
        alone = ", alone" if attempt.losses > 1 else ""
        notify(f"{attempt.task.record.name} goes on from its checkpoint{alone}: {reason}")
        self._waiting.appendleft(attempt)
        return True

    def _out_of_memory(self, attempt: _Attempt, reason: str) -> bool:
        if not (remedy := with_more_room(attempt.resources, attempt.candidate)):
            if attempt.candidate.counts.batch_norm:
                reason += "; BatchNorm would learn otherwise from a batch in parts, so lower train.batch_size"
            return self._end(attempt, "failed", reason=reason)
        attempt.resources, how = remedy
        notify(f"{attempt.task.record.name} ran out of memory, and is retried with {how}.")
        self._waiting.appendleft(attempt)
        return True

    def _keep(self, name: str, path: Path) -> bool:
        """Copy what a worker left on the storage into the run folder."""
        try:
            content = self._storage.read(name)
        except DamagedFile:
            return False
        if content:
            write_atomically(path, content)
        return bool(content)

    def _update(self, attempt: _Attempt, **changes: Any) -> TrialRecord:
        record = attempt.task.record.model_copy(update=changes)
        attempt.task = replace(attempt.task, record=record)
        self._store.save(record)
        self._display.running(record, attempt.task.until)
        return record

    def _end(self, attempt: _Attempt, status: Status, **changes: Any) -> bool:
        self._save_ended(record := _ended(attempt.task.record, status, **changes))
        self._task_is_over(record)
        return True

    def _save_ended(self, record: TrialRecord) -> None:
        self._store.save(record)
        self._storage.delete(weights_name(record))
        self._storage.delete(predictions_name(record))
        if record.status != "failed":  # --retry-failed goes on from it
            self._storage.delete(checkpoint_name(record))
        self._outputs.csv_is_behind = True


def _ended(record: TrialRecord, status: Status, **changes: Any) -> TrialRecord:
    return record.model_copy(update=changes | {"status": status, "finished": time.time()})
