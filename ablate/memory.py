"""How much memory this process may have. In a container or a batch job, psutil gives the host's figures."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from ablate.batch_job import memory_grants

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, of cgroups v2 and v1


def _limits() -> Iterator[int]:
    """Of this process's control group and of those above it: Slurm sets a job's some levels up."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in [own, *own.parents] if controller in LIMIT_FILES else ():
            file = CGROUPS / controller / group / LIMIT_FILES[controller]
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *_limits(), *memory_grants()])


def free_bytes() -> int:
    return min(psutil.virtual_memory().available, total_bytes())


def is_out_of_memory(error: BaseException) -> bool:
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory", "STATUS_ALLOC_FAILED"))
    return said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    if was_on := gc.isenabled():  # only then, or two threads could leave it off for good
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
