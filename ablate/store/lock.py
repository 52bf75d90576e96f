"""Holding a run folder for one process: by `flock`, or by a lease where the file system has none, as Lustre may."""

import errno
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import filelock

from ablate.console import notify
from ablate.errors import InputError, RunFailed
from ablate.store.heartbeat import HEARTBEAT, SILENCE_SECONDS, Heartbeat

LOCK = ".lock"  # the names of all the files of either kind start with this
LEASE = f"{LOCK}.lease"
RENEWAL_SECONDS = 5
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # the last is from Cray's DVS, and has no name here


class RunLock:
    """The system lets go of a `flock` when its process dies. A lease runs out once nobody renews it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._held = folder, ExitStack()
        self._lease: filelock.SoftFileLease | None = None

    def __enter__(self) -> Self:
        try:
            with self._held:  # a failure lets go of what was taken so far
                self._acquire()
                taken = self._held.pop_all()
        except filelock.Timeout:
            raise InputError(f"another ablate process is working on {self._folder}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self._folder}: {error.strerror}") from error
        self._held = taken
        return self

    def __exit__(self, *error: object) -> None:
        self._lease = None
        self._held.close()

    def _acquire(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # One node may mount the folder with `flock` and another without, so each kind looks for the other's holder.
        has_flock = self._take_flock()
        if not has_flock or (self._folder / LEASE).exists():
            self._take_lease()
        if not has_flock and self._has_heartbeat():
            raise filelock.Timeout(LOCK)

    def _take_flock(self) -> bool:
        try:
            # The library's own fallback is a marker that only its holder's host can clear.
            self._held.enter_context(filelock.FileLock(self._folder / LOCK, blocking=False, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            return False
        return True

    def _take_lease(self) -> None:
        """The wait is timed by this node's clock alone, and ends as soon as the holder shows that it is alive."""
        lease = filelock.SoftFileLease(
            self._folder / LEASE,
            lease_duration=SILENCE_SECONDS,
            heartbeat_interval=RENEWAL_SECONDS,
            on_compromise=lambda _: self._abandon(),
            thread_local=False,
        )
        if renewed := self._last_renewal():
            notify(f"Waiting up to {SILENCE_SECONDS} seconds, to see whether the holder of {self._folder} is alive.")
        lease.acquire(2 * SILENCE_SECONDS, cancel_check=lambda: self._last_renewal() not in (renewed, None))
        self._held.callback(lease.release)
        self._lease = lease

    def _last_renewal(self) -> int | None:
        with suppress(FileNotFoundError):
            return (self._folder / LEASE).stat().st_mtime_ns
        return None

    def _has_heartbeat(self) -> bool:
        with suppress(OSError, ValueError):
            return Heartbeat.model_validate_json((self._folder / HEARTBEAT).read_bytes()).is_alive()
        return False

    def require_held(self) -> None:
        """Before a write: a process that was suspended can wake to find that its lease has gone to another."""
        if (lease := self._lease) and not ((owner := lease.owner) and owner.token == lease.token):
            self._abandon()

    def _abandon(self) -> None:
        """As `kill -9` would, which loses no trial. Cleaning up would delete the new holder's checkpoints."""
        try:
            notify(f"error: this process has lost its hold on {self._folder}, where another may be working now")
        finally:
            os._exit(RunFailed.exit_status)
