"""A launch's sign of life. Readers go by this file and never touch the lock, which a starting launch must find free."""

import os
import socket
import time
from pathlib import Path

import psutil
from pydantic import Field

from ablate.formatting import counted, duration
from ablate.store.records import FORMAT_VERSION, Stored

HEARTBEAT = ".heartbeat.json"
SILENCE_SECONDS = 90  # a shared file system can show a write a minute late


def this_host() -> str:
    """Containers can share a host name, and not their process numbers."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}".strip()


def _part_of(used: float, limit: float) -> str:
    """Both in one unit, which is fine enough for the first to be seen to move."""
    unit, seconds = next(((unit, size) for unit, size in (("h", 3600), ("min", 60)) if limit >= 10 * size), ("s", 1))
    return f"{used / seconds:.0f} {unit} of {round(limit / seconds, 1):g} {unit}"


class Standing(Stored):
    """How far a launch has got, for the terminal and the page alike."""

    done: int  # ended or paused
    total: int  # with a budget, only a guess
    complete: int = 0
    paused: int = 0
    training: tuple[int, ...] = ()  # the trials that this launch has started and not ended
    slots: int | None = None  # how many can train at once
    slots_used: float | None = None  # their share in training, on average since the first trial started
    budget: float | None = None
    spent: float = 0  # of the budget, over all launches
    time_limit: float | None = None
    elapsed: float = 0  # of the time limit
    seconds_left: float | None = None  # by the clock

    @property
    def share(self) -> float:
        """Of whichever limit is nearest."""
        work = self.spent / self.budget if self.budget else self.done / max(self.total, 1)
        return min(max(work, self.elapsed / self.time_limit if self.time_limit else 0), 1)

    @property
    def count(self) -> str:
        if self.budget:
            return f"{_part_of(self.spent, self.budget)} used; {self.complete:,} complete, {self.paused:,} paused"
        return f"{self.done:,} of {counted(self.total, 'trial')} done"

    @property
    def outlook(self) -> list[str]:
        words = []
        if self.time_limit and self.elapsed < self.time_limit:
            words.append(f"{_part_of(self.elapsed, self.time_limit)} used under the time limit")
        elif self.time_limit:
            words.append("the time limit is reached, so no more trials start")
        if self.seconds_left:
            words.append(f"about {duration(self.seconds_left)} left")
        return words

    @property
    def text(self) -> str:
        return ", ".join([self.count, *self.outlook])


class Heartbeat(Standing):
    """Rewritten while a launch lasts, and removed once it has trained all that it had to."""

    format_version: int = FORMAT_VERSION
    host: str = Field(default_factory=this_host)
    pid: int = Field(default_factory=os.getpid, gt=0)
    written: float = Field(default_factory=time.time)
    ray_dashboard: str | None = None
    stopped: str | None = None  # why the launch ended early, if it lived to say so
    is_confirmation: bool = False
    unfinished_study: "Heartbeat | None" = None  # its last beat, which a confirmation puts back when it is done

    def is_alive(self, seen_to_change: float = 0.0) -> bool:
        """`seen_to_change` is by the reader's clock, so a writer whose clock is behind still counts as alive."""
        if self.stopped or (self.host == this_host() and not _is_running(self.pid)):
            return False
        return time.time() - (seen_to_change or self.written) < SILENCE_SECONDS


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return not Path("/proc/1").exists() and psutil.LINUX  # other users' processes can be hidden
    except psutil.AccessDenied:
        return True
