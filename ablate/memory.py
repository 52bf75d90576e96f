"""How much memory this machine has. In a container, psutil gives the host's figures."""

from pathlib import Path

import psutil

CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_bytes() -> int:
    limits = (file.read_text().strip() for file in CONTAINER_LIMITS if file.exists())
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def free_bytes() -> int:
    return min(psutil.virtual_memory().available, total_bytes())
