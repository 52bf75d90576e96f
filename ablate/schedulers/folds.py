"""Cross-validation for any scheduler: each of its tasks becomes a task for each fold."""

from collections import deque
from dataclasses import replace
from statistics import fmean
from typing import Any

from ablate.schedulers.scheduler import Scheduler, Task
from ablate.store.folds import as_fold, joined
from ablate.store.records import Manifest, TrialRecord


class FoldScheduler(Scheduler):
    def __init__(self, inner: Scheduler, manifest: Manifest) -> None:
        """`inner` was given joined records, and only ever hears of such."""
        super().__init__(part for record in inner.records.values() for part in record.parts)
        self._inner, self._manifest, self.expected = inner, manifest, inner.expected
        self._parts = {whole: [part.trial for part in record.parts] for whole, record in inner.records.items()}
        self._whole_of = {part: whole for whole, parts in self._parts.items() for part in parts}
        self._open: dict[int, set[int]] = {}  # the folds whose tasks have yet to end
        self._waiting: deque[Task] = deque()
        self._mean_folds = fmean(self._folds(candidate.dataset) or 1 for candidate in inner.expected)
        self._count()

    def _folds(self, dataset: str | None) -> int:
        return len(self._manifest.on(dataset).data.folds)

    def _count(self) -> None:
        self.total = round(self._inner.total * self._mean_folds)

    def trials(self) -> list[TrialRecord]:
        return [self.records[part] for whole in self._inner.trials() for part in self._parts[whole.trial]]

    def has_work(self) -> bool:
        return any(self._open.values()) or self._inner.has_work()

    def next_task(self) -> Task | None:
        while not self._waiting and (task := self._inner.next_task()):
            self._split(task)
        self._count()
        return self._waiting.popleft() if self._waiting else None

    def _split(self, task: Task) -> None:
        whole, folds = task.record, self._folds(task.record.dataset)
        known = {self.records[part].fold: self.records[part] for part in self._parts.get(whole.trial, ())}
        parts = [whole]  # on a data set without folds
        if folds:
            parts = []
            for fold in range(folds):
                if part := known.get(fold):
                    parts.append(part.model_copy(update={"arm": whole.arm}))
                else:
                    parts.append(as_fold(whole, fold, self._inner.new_number() if known or fold else whole.trial))
        self.records |= {part.trial: part for part in parts}
        self._parts[whole.trial] = [part.trial for part in parts]
        self._whole_of |= dict.fromkeys(self._parts[whole.trial], whole.trial)
        due = [part for part in parts if not part.ended]
        self._open[whole.trial] = {part.trial for part in due}
        self._waiting += [replace(task, record=part) for part in due]

    def observe(self, record: TrialRecord) -> None:
        super().observe(record)
        whole = self._whole_of[record.trial]
        self._open[whole].remove(record.trial)
        if not self._open[whole]:
            if record.fold is not None:
                record = joined((self.records[part] for part in self._parts[whole]), self._folds(record.dataset))
            self._inner.observe(record.model_copy(update={"trial": whole}))
            self._count()

    def given_up(self) -> list[tuple[TrialRecord, str]]:
        stopped = []
        for whole, reason in self._inner.given_up():
            self._open[whole.trial] = {part for part in self._parts[whole.trial] if not self.records[part].ended}
            stopped += [(self.records[part], reason) for part in sorted(self._open[whole.trial])]
        return stopped

    def plan(self) -> dict[str, Any]:
        plan = dict(self._inner.plan())
        if "outside" in plan:
            plan["outside"] = sorted(part for whole in plan["outside"] for part in self._parts[whole])
        if "moved" in plan:
            plan["moved"] = {part: factors for whole, factors in plan["moved"].items() for part in self._parts[whole]}
        return plan


def over_folds(scheduler: Scheduler, manifest: Manifest) -> Scheduler:
    has_folds = any(manifest.on(candidate.dataset).data.folds for candidate in scheduler.expected)
    return (
        FoldScheduler(scheduler, manifest)
        if has_folds or any(r.folds for r in scheduler.records.values())
        else scheduler
    )
