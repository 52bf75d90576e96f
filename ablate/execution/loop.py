"""Follows each trial from proposal to record: retries, early stops and giving up. It does not call Ray."""

import math
import re
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from ablate.console import notify
from ablate.errors import RunFailed
from ablate.execution.executor import Allotment, Event
from ablate.execution.progress import Display
from ablate.execution.resources import Allotter, enlarged
from ablate.execution.storage import Storage, StorageError, Torn, checkpoint_name, weights_name
from ablate.models.windowed.specs import Architecture
from ablate.plan.planner import Planner
from ablate.schedulers.ablation import Agenda
from ablate.store.files import write_atomically
from ablate.store.records import Status, TrialRecord
from ablate.store.store import Ledger

ALIKE_FAILURES = 4


@dataclass
class Attempt:
    record: TrialRecord
    architecture: Architecture
    allotment: Allotment
    crashes: int = 0  # since the last finished epoch


class Coordinator:
    def __init__(
        self, ledger: Ledger, planner: Planner, agenda: Agenda, allotter: Allotter, storage: Storage, display: Display
    ) -> None:
        self.ledger, self.planner, self.agenda = ledger, planner, agenda
        self.allotter, self.storage, self.display = allotter, storage, display
        spec = planner.study.spec
        self.retries = spec.resources.retries
        limit = spec.search.time_limit if spec.search and "main" in agenda.phases else None
        self._limit, self._deadline = limit or math.inf, math.inf
        self.waiting = deque(self._attempt(r) for r in ledger.of_phase(*agenda.phases) if r.status == "running")

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def _attempt(self, record: TrialRecord) -> Attempt:
        candidate = self.planner.recorded(record)
        return Attempt(record, candidate.architecture, self.allotter.allot(candidate))

    def next_attempt(self) -> Attempt | None:
        if self.waiting:
            return self.waiting.popleft()
        record = None if self.out_of_time else self.agenda.propose()
        self.display.total = self.agenda.total
        return self._attempt(record) if record else None

    def handle(self, attempt: Attempt, event: Event) -> bool:
        """True once this attempt is over."""
        record = attempt.record
        match event.kind:
            case "started":
                if self.out_of_time and record.trial not in self.ledger.records:
                    return True
                self._deadline = min(self._deadline, time.monotonic() + self._limit)
                self._update(attempt, device=event.device)
            case "alive":
                if event.message:
                    notify(event.message)
            case "epoch":
                attempt.crashes = 0 if len(event.curve) > len(record.curve) else attempt.crashes
                self._update(attempt, curve=event.curve)
                if len(event.curve) < record.train["epochs"] and (reason := self.agenda.reason_to_stop(attempt.record)):
                    return self._end(attempt, "stopped", reason=reason, accuracy=event.curve[-1].accuracy)
            case "complete":
                if record.phase == "main" and not self._keep_weights(record):
                    return self.crashed(attempt, "its weights did not arrive whole")
                scores = {"accuracy": event.curve[-1].accuracy, "test_accuracy": event.test_accuracy}
                return self._end(attempt, "complete", curve=event.curve, **scores)
            case "diverged":
                return self._end(attempt, "diverged", curve=event.curve, reason=event.message)
            case "out_of_memory":
                return self._out_of_memory(attempt, event.message)
            case "crashed":
                return self.crashed(attempt, event.message)
            case "storage_failed":
                raise StorageError(event.message)
        return False

    def crashed(self, attempt: Attempt, reason: str) -> bool:
        attempt.crashes += 1
        if attempt.crashes > self.retries:
            return self._end(attempt, "failed", reason=reason)
        notify(f"{attempt.record.name} crashed, and is retried ({attempt.crashes} of {self.retries}): {reason}")
        self.waiting.appendleft(attempt)
        return True

    def _out_of_memory(self, attempt: Attempt, reason: str) -> bool:
        if not (larger := enlarged(attempt.allotment, attempt.record.train["batch_size"])):
            return self._end(attempt, "failed", reason=reason)
        more_gpu = larger.gpus > attempt.allotment.gpus
        how = f"{larger.gpus:g} of a GPU" if more_gpu else f"each batch in {larger.micro_batches} passes"
        notify(f"{attempt.record.name} ran out of memory, and is retried with {how}.")
        attempt.allotment = larger
        self.waiting.appendleft(attempt)
        return True

    def _keep_weights(self, record: TrialRecord) -> bool:
        try:
            weights = self.storage.read(weights_name(record))
        except Torn:
            return False
        if weights:
            write_atomically(self.ledger.folder.weights_file(record.trial), weights)
        return bool(weights)

    def _update(self, attempt: Attempt, **changes: Any) -> None:
        attempt.record = attempt.record.model_copy(update=changes)
        self.ledger.save(attempt.record)
        self.display.running(attempt.record)

    def _end(self, attempt: Attempt, status: Status, **changes: Any) -> bool:
        record = attempt.record.model_copy(update=changes | {"status": status, "finished": time.time()})
        self.ledger.save(record)
        self.storage.delete(weights_name(record))
        if status != "failed":  # --retry-failed goes on from it
            self.storage.delete(checkpoint_name(record))
        self.agenda.observe(record)
        self.ledger.write_csv()
        self.display.ended(record)
        if status == "failed":
            self._give_up_if_all_fail_alike(record)
        return True

    def _give_up_if_all_fail_alike(self, last: TrialRecord) -> None:
        ended = [record for record in self.ledger.of_phase(*self.agenda.phases) if record.status != "running"]
        causes = {(record.status, re.sub(r"\d+", "", record.reason or "")) for record in ended}
        # An epoch of a trial that is still running shows that not all of them fail.
        if len(ended) >= ALIKE_FAILURES and len(causes) == 1 and not self._others_advance():
            raise RunFailed(f"the first {len(ended)} trials all failed alike, so the study stops:\n  {last.reason}")

    def _others_advance(self) -> bool:
        return any(r.status == "running" and r.curve for r in self.ledger.of_phase(*self.agenda.phases))
