"""How much memory a trial takes, and which models cannot fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ablate.analysis.formatting import quantity
from ablate.errors import RunFailed
from ablate.plan.candidate import Candidate

CONTEXT_BYTES = 750_000_000  # allowed for a process's CUDA context, which torch's allocator does not count
PROCESS_BYTES = 2 * CONTEXT_BYTES  # with the libraries' workspaces
HOST_PROCESS_BYTES = 600_000_000  # allowed for a process on CPUs, with torch loaded
TEMPORARIES = 1.3  # a step on CPUs peaks at about this many times what it keeps for the backward pass


def _state_bytes(candidate: Candidate) -> int:
    """Weights, gradients and two moments."""
    return 16 * candidate.counts.params - 12 * candidate.counts.frozen


def training_bytes(candidate: Candidate) -> int:
    """On a GPU, with a batch's activations at fp32, which leaves room for temporaries."""
    return PROCESS_BYTES + _state_bytes(candidate) + 4 * candidate.counts.activations * candidate.train.batch_size


def cpu_bytes(candidate: Candidate, parts: int) -> float:
    """For a process on CPUs that holds one of so many parts of a batch at a time."""
    images = math.ceil(candidate.train.batch_size / parts)
    return HOST_PROCESS_BYTES + _state_bytes(candidate) + TEMPORARIES * 4 * candidate.counts.activations * images


def too_large(candidate: Candidate, limit: int | None) -> str | None:
    """Why a model cannot be trained even one image at a time, with that image's activations in half precision."""
    if limit is None or (least := _state_bytes(candidate) + 2 * candidate.counts.activations) <= limit:
        return None
    size = quantity(candidate.params)
    return f"training {size} parameters takes {least / 1e9:,.1f} GB or more, and a trial can have {limit / 1e9:,.1f} GB"


def allocator_fraction(share: float, card_bytes: int) -> float:
    """What torch may take of a card, so that a trial which outgrows its share fails, and not its neighbour."""
    return 1.0 if share == 1 else max(share - CONTEXT_BYTES / card_bytes, share / 2)


def is_out_of_memory(error: BaseException) -> bool:
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def if_out_of_memory(message: str) -> Iterator[None]:
    """Raises RunFailed with this in place of the allocator's error."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunFailed(message) from None
