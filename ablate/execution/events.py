"""What the loop hears of a task. Ray's thin trials pass these on, so nothing here loads torch."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from ablate.errors import StorageError, users_line
from ablate.memory import is_out_of_memory
from ablate.store.records import Epoch, Scores, Signature

ProgressKind = Literal["started", "built", "notice", "epoch"]
# A task is `lost` with a process that others were using too, so it may not be to blame.
FailureKind = Literal["crashed", "lost", "out_of_memory", "storage_failed"]
FinalKind = Literal["complete", "paused", "diverged"] | FailureKind
FAILURES = get_args(FailureKind)


@dataclass(frozen=True)
class Event:
    trial: int
    kind: ProgressKind | FinalKind
    curve: list[Epoch] = field(default_factory=list)
    message: str = ""
    device: str | None = None
    signature: Signature | None = None
    test_scores: Scores = field(default_factory=dict)
    other_test_scores: dict[str, Scores] = field(default_factory=dict)

    @property
    def is_last(self) -> bool:
        return self.kind not in get_args(ProgressKind)


def failure(trial: int, error: BaseException) -> Event:
    if isinstance(error, StorageError):
        return Event(trial, "storage_failed", message=str(error))
    where = users_line(error, quoted=False)
    message = f"{type(error).__name__}: {str(error).strip()[:500]}{where}"
    return Event(trial, "out_of_memory" if is_out_of_memory(error) else "crashed", message=message)
