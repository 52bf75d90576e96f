"""The one loop: tasks from a scheduler go to an executor, and its events become records."""

import math
import re
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ablate.console import notify
from ablate.errors import RunFailed, StorageError
from ablate.execution.events import Event
from ablate.execution.executor import Executor
from ablate.execution.outputs import Outputs
from ablate.execution.progress import Display
from ablate.execution.resources import ResourcePolicy, Resources, host_bytes, why_it_cannot_fit, with_more_room
from ablate.execution.storage import Storage, Torn, checkpoint_name, predictions_name, weights_name
from ablate.plan.candidate import Candidate
from ablate.plan.code_changes import code_of
from ablate.plan.planner import Planner
from ablate.schedulers.scheduler import Scheduler, Task
from ablate.store.files import write_atomically
from ablate.store.integrity import digests
from ablate.store.records import Signature, Status, TrialRecord
from ablate.store.store import Store
from ablate.training.signature import difference

ALIKE_FAILURES = 4


@dataclass
class _Attempt:
    """What the loop remembers of a task between its events."""

    task: Task  # with the trial's latest record
    candidate: Candidate
    resources: Resources
    crashes: int = 0  # since the last new epoch, as are the losses
    losses: int = 0


class Loop:
    def __init__(
        self,
        scheduler: Scheduler,
        planner: Planner,
        policy: ResourcePolicy,
        store: Store,
        storage: Storage,
        outputs: Outputs,
        display: Display,
        time_limit: float | None,
    ) -> None:
        self._scheduler, self._planner, self._policy = scheduler, planner, policy
        self._store, self._storage, self._outputs, self._display = store, storage, outputs, display
        self._limit, self._deadline = time_limit or math.inf, math.inf
        self._running: dict[int, _Attempt] = {}
        self._waiting: deque[_Attempt] = deque()  # to be retried, or for room in memory
        self._notify_once = cache(notify)
        self._signatures = {r.key: r.signature for r in store.records.values() if r.signature and r.has_result}

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def run(self, executor: Executor) -> None:
        while True:
            self._fill(executor)
            if not self._running:
                return
            if (event := executor.poll()) and self._is_last(self._running[event.trial], event):
                del self._running[event.trial]
                executor.release(event.trial)
            self._outputs.refresh_now_and_then()

    def _fill(self, executor: Executor) -> None:
        typical, most = self._policy.typical, self._policy.spec.max_concurrent or math.inf
        room = executor.capacity(typical) * typical.load + 1e-9
        room -= sum(attempt.resources.load for attempt in self._running.values())
        while len(self._running) < most and room >= typical.load and (attempt := self._next_attempt()):
            held = [*self._running.values(), attempt]
            fits_in_memory = self._policy.holds(sum(host_bytes(each.candidate, each.resources) for each in held))
            if self._running and not (fits_in_memory and attempt.resources.load <= room):
                if not fits_in_memory:
                    self._notify_once(
                        "Fewer trials run at a time than the workers could take, so that they fit in memory."
                    )
                self._waiting.appendleft(attempt)
                break
            room -= attempt.resources.load
            self._running[attempt.task.record.trial] = attempt
            executor.submit(attempt.task, attempt.resources)

    def _next_attempt(self) -> _Attempt | None:
        if self._waiting:
            return self._waiting.popleft()
        while True:
            task = None if self.out_of_time else self._scheduler.next_task()
            self._display.total = self._scheduler.total
            if task is None:
                return None
            candidate = self._planner.recorded(task.record)
            if reason := why_it_cannot_fit(self._policy.spec, self._policy.machines, candidate):
                self._finish(task.record, "failed", reason=reason)  # the start checked only a sample
                continue
            resources = self._policy.resources_for(candidate)
            if (passes := resources.micro_batches) > 1:
                notify(f"To fit in memory, {task.record.name} trains each batch in {passes} passes.")
            return _Attempt(task, candidate, resources)

    def _is_last(self, attempt: _Attempt, event: Event) -> bool:
        """Act on an event, and say whether the attempt is over."""
        record, curve = attempt.task.record, event.curve
        match event.kind:
            case "started":
                if self.out_of_time and record.trial not in self._store.records:
                    return True
                self._deadline = min(self._deadline, time.monotonic() + self._limit)
                self._update(attempt, status="running", device=event.device, code=code_of(self._planner, record))
            case "built":
                assert event.signature
                self._require_same_network(record, event.signature)
                self._update(attempt, signature=event.signature)
            case "notice":
                self._notify_once(event.message)
            case "epoch" if len(curve) > len(record.curve):  # or else it is catching up from an earlier checkpoint
                attempt.crashes = attempt.losses = 0
                self._update(attempt, curve=curve)
            case "paused":
                self._scheduler.observe(record := self._update(attempt, status="paused", curve=curve))
                self._display.total = self._scheduler.total
                self._display.ended(record)
                for hopeless, reason in self._scheduler.given_up():
                    self._finish(hopeless, "stopped", reason=reason, scores=hopeless.curve[-1].scores)
                return True
            case "complete":
                folder = self._store.folder
                if record.phase == "main" and not self._keep(weights_name(record), folder.weights_file(record.trial)):
                    return self._crashed(attempt, "its weights did not arrive whole")
                if not self._keep(predictions_name(record), folder.predictions.trial_file(record.trial)):
                    return self._crashed(attempt, "its predictions did not arrive whole")
                results = {"scores": curve[-1].scores, "test_scores": event.test_scores}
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
        notify(
            f"{attempt.task.record.name} goes on from its checkpoint{', alone' if attempt.losses > 1 else ''}: {reason}"
        )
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
        except Torn:
            return False
        if content:
            write_atomically(path, content)
        return bool(content)

    def _update(self, attempt: _Attempt, **changes: Any) -> TrialRecord:
        record = attempt.task.record.model_copy(update=changes)
        attempt.task = replace(attempt.task, record=record)
        self._store.save(record)
        self._display.running(record)
        return record

    def _end(self, attempt: _Attempt, status: Status, **changes: Any) -> bool:
        self._finish(attempt.task.record, status, **changes)
        return True

    def _finish(self, record: TrialRecord, status: Status, **changes: Any) -> None:
        record = record.model_copy(update=changes | {"status": status, "finished": time.time()})
        self._store.save(record)
        self._storage.delete(weights_name(record))
        self._storage.delete(predictions_name(record))
        if status != "failed":  # --retry-failed goes on from it
            self._storage.delete(checkpoint_name(record))
        self._scheduler.observe(record)
        self._store.amend_manifest(**self._scheduler.plan())
        self._outputs.write_csv()
        self._display.total = self._scheduler.total
        self._display.ended(record)
        if status == "failed":
            self._give_up_if_all_fail_alike(record)

    def _give_up_if_all_fail_alike(self, last: TrialRecord) -> None:
        records = [self._store.records.get(record.trial, record) for record in self._scheduler.trials()]
        ended = [record for record in self._scheduler.trials() if record.ended]
        causes = {(record.status, re.sub(r"\d+", "", record.reason or "")) for record in ended}
        # An epoch of a trial that is still running shows that not all of them fail.
        if len(ended) >= ALIKE_FAILURES and len(causes) == 1 and not any(r.curve for r in records if not r.ended):
            raise RunFailed(f"the first {len(ended)} trials all failed alike, so the study stops:\n  {last.reason}")
