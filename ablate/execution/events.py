"""What the loop hears of a task. Ray's thin trials pass these on, so nothing here loads torch."""

import traceback
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal, get_args

from ablate.errors import StorageError, is_users
from ablate.memory import is_out_of_memory
from ablate.store.records import Epoch, Scores, Signature

Progress = Literal["started", "built", "notice", "epoch"]
# A task is `lost` with a process that others were using too, so it may not be to blame.
Failure = Literal["crashed", "lost", "out_of_memory", "storage_failed"]
Outcome = Literal["complete", "paused", "diverged"] | Failure
FAILURES = get_args(Failure)


@dataclass(frozen=True)
class Event:
    trial: int
    kind: Progress | Outcome
    curve: list[Epoch] = field(default_factory=list)
    message: str = ""
    device: str | None = None
    signature: Signature | None = None
    test_scores: Scores = field(default_factory=dict)

    @property
    def is_last(self) -> bool:
        return self.kind not in get_args(Progress)


def failure(trial: int, error: BaseException) -> Event:
    if isinstance(error, StorageError):
        return Event(trial, "storage_failed", message=str(error))
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in frames if is_users(frame.filename)] or frames
    where = f" ({PurePath(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    message = f"{type(error).__name__}: {str(error).strip()[:500]}{where}"
    return Event(trial, "out_of_memory" if is_out_of_memory(error) else "crashed", message=message)
