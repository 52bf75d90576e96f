"""A launch's sign of life. Readers go by this file and never touch the lock, which a starting launch must find free."""

import os
import socket
import time
from pathlib import Path

import psutil
from pydantic import Field

from ablate.store.records import FORMAT_VERSION, Stored

HEARTBEAT = ".heartbeat.json"
SILENCE_SECONDS = 90  # a shared file system can show a write a minute late


def this_host() -> str:
    """Containers can share a host name, and not their process numbers."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}".strip()


class Heartbeat(Stored):
    """Rewritten while a launch lasts, and removed once it has trained all that it had to."""

    format_version: int = FORMAT_VERSION
    host: str = Field(default_factory=this_host)
    pid: int = Field(default_factory=os.getpid, gt=0)
    written: float = Field(default_factory=time.time)
    done: int
    total: int
    training: tuple[int, ...] = ()  # the trials that this launch has started and not ended
    seconds_left: float | None = None
    ray_dashboard: str | None = None
    stopped: str | None = None  # why the launch ended early, if it lived to say so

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
