"""A check made before pixels are allocated."""

from ablate.errors import InputError
from ablate.memory import free_bytes
from ablate.study.data import DataSpec


def array_limit(spec: DataSpec) -> int:
    """Of images held at their own size. A small cache asks for streaming; it should not reject an ordinary array."""
    return max(spec.cache_bytes, DataSpec().cache_bytes)


def require_room(nbytes: int, what: str, advice: str) -> None:
    # Twice the size, because pixels are copied when validation is held out, and again into Ray's object store.
    if 2 * nbytes > (free := free_bytes()):
        raise InputError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, over half of the {free / 1e9:,.1f} GB of free memory; {advice}"
        )
