"""What every scheduler does: hand out tasks, and hear their results."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ablate.plan.candidate import Candidate
from ablate.store.records import Phase, TrialRecord


@dataclass(frozen=True)
class Task:
    """Train this trial until this epoch, from its checkpoint if it has one. Short of its last epoch, it is paused."""

    record: TrialRecord
    until: int

    @classmethod
    def whole(cls, record: TrialRecord) -> "Task":
        return cls(record, record.train["epochs"])


class Scheduler(ABC):
    """It starts from a run's records, so a launch after a crash is like any other."""

    total = 0  # of `trials()` when all is done, as far as is known
    expected: Sequence[Candidate] = ()  # a sample of the models to come

    def __init__(self, records: Iterable[TrialRecord]) -> None:
        self.records = {record.trial: record for record in records}
        # The lowest free numbers, so that a fixed grid gets the same ones however often it is interrupted.
        taken = {part.trial for record in self.records.values() for part in record.parts}
        self.new_number = (number for number in count() if number not in taken).__next__

    @abstractmethod
    def trials(self) -> list[TrialRecord]:
        """The records that it answers for."""

    @abstractmethod
    def next_task(self) -> Task | None:
        """None if there is nothing to train until a running task ends."""

    def observe(self, record: TrialRecord) -> None:
        """A task is over: its trial has ended, or is paused."""
        self.records[record.trial] = record

    def hear_epoch(self, record: TrialRecord) -> None:  # noqa: B027 - most schedulers need only the end
        """A running task has finished an epoch."""

    def has_work(self) -> bool:
        """Asked while no task runs."""
        return sum(record.ended for record in self.trials()) < self.total

    def given_up(self) -> list[tuple[TrialRecord, str]]:
        """Paused trials that it will never take up again, with the reason. Asked when one has been paused."""
        return []

    def plan(self) -> dict[str, Any]:
        """The manifest's fields that tell a reader which records answer the study."""
        return {}

    def _new_record(self, candidate: Candidate, seed: int, phase: Phase = "main", **fields: Any) -> TrialRecord:
        record = candidate.record(self.new_number(), seed, phase, **fields)
        self.records[record.trial] = record
        return record


Slot = tuple[Phase, str, int]  # a trial's identity within a run: its phase, key and seed


@dataclass(frozen=True)
class TrialRequest:
    candidate: Candidate
    seed: int
    phase: Phase
    fields: dict[str, Any] = field(default_factory=dict)  # of its record

    @property
    def slot(self) -> Slot:
        return self.phase, self.candidate.key, self.seed


class ListScheduler(Scheduler):
    """Trains a list of trials in order, less those that have ended."""

    def __init__(self, records: Iterable[TrialRecord]) -> None:
        super().__init__(records)
        self._stored: dict[Slot, int] = {(r.phase, r.key, r.seed): r.trial for r in self.records.values()}
        self._requests: dict[Slot, TrialRequest] = {}
        self._waiting: deque[TrialRequest] = deque()
        self._handed_out: set[Slot] = set()

    def _request(self, requests: Iterable[TrialRequest]) -> None:
        """Replace the list."""
        self._requests = {}
        for request in requests:
            self._requests.setdefault(request.slot, request)
        self._waiting = deque(
            request
            for slot, request in self._requests.items()
            if slot not in self._handed_out and not ((record := self._record_of(request)) and record.ended)
        )
        self.total = len(self._requests)

    def _record_of(self, request: TrialRequest) -> TrialRecord | None:
        return self.records[self._stored[request.slot]] if request.slot in self._stored else None

    def trials(self) -> list[TrialRecord]:
        return list(filter(None, map(self._record_of, self._requests.values())))

    def next_task(self) -> Task | None:
        if not self._waiting:
            return None
        request = self._waiting.popleft()
        self._handed_out.add(request.slot)
        if record := self._record_of(request):
            return Task.whole(record.model_copy(update=request.fields))
        record = self._new_record(request.candidate, request.seed, request.phase, **request.fields)
        self._stored[request.slot] = record.trial
        return Task.whole(record)
