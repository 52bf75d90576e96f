"""A check made before pixels are allocated."""

from pathlib import Path

import psutil

from ablate.errors import InputError
from ablate.study.data import DataSpec

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_bytes() -> int:
    free = psutil.virtual_memory().available  # in a container, this is the host's
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else ""
    return min(free, int(limit)) if limit.isdecimal() else free


def array_limit(spec: DataSpec) -> int:
    """Of images held at their own size. A small cache asks for streaming; it should not turn an ordinary array away."""
    return max(spec.cache_bytes, DataSpec().cache_bytes)


def require_room(nbytes: int, what: str, advice: str) -> None:
    # Twice the size, because pixels are copied when a split is carved and again into Ray's object store.
    if 2 * nbytes > (free := free_bytes()):
        raise InputError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, over half of the {free / 1e9:,.1f} GB of free memory; {advice}"
        )
