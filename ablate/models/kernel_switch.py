"""The switch for the GPU kernels in `windowed/kernels/`. It needs neither torch nor Triton."""

from collections.abc import Iterator
from contextlib import contextmanager

_allowed = True  # a plain global, which torch.compile can guard on


def are_kernels_allowed() -> bool:
    return _allowed


@contextmanager
def kernels_allowed(allowed: bool) -> Iterator[None]:
    """With False, every forward pass inside takes the plain form. This holds for the whole process."""
    global _allowed
    before, _allowed = _allowed, allowed
    try:
        yield
    finally:
        _allowed = before
