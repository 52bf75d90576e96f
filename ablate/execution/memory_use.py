"""How much memory a trial takes, and which models cannot fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from ablate.errors import RunFailed
from ablate.formatting import quantity
from ablate.memory import is_out_of_memory
from ablate.plan.candidate import Candidate

WORKER_BYTES = 1_500_000_000  # allowed on a card for the CUDA context and the libraries
LANE_BYTES = 400_000_000  # allowed on a card for a trial's batches, their augmentation, and cuBLAS's workspace
THIN_TRIAL_BYTES = 120_000_000  # of the host's, for the process of Tune's that stands for a trial on a card
HOST_PROCESS_BYTES = 600_000_000  # allowed for a process on CPUs, with torch loaded
TEMPORARIES = 1.3  # a step on CPUs peaks at about this many times what it keeps for the backward pass


def _state_bytes(candidate: Candidate) -> int:
    """Weights, gradients and two moments."""
    return 16 * candidate.counts.params - 12 * candidate.counts.frozen


def training_bytes(candidate: Candidate) -> int:
    """On a GPU. Twice a step's: a graph keeps its own activations, and its first replay is checked against copies."""
    return LANE_BYTES + 2 * (_state_bytes(candidate) + 4 * candidate.counts.activations * candidate.train.batch_size)


def cpu_bytes(candidate: Candidate, parts: int, load: float = 1) -> float:
    """For a trial on CPUs that holds one of so many parts of a batch at a time, with its `load` of a process."""
    activations = TEMPORARIES * 4 * candidate.counts.activations * math.ceil(candidate.train.batch_size / parts)
    return load * HOST_PROCESS_BYTES + _state_bytes(candidate) + activations


def too_large(candidate: Candidate, limit: int | None) -> str | None:
    """Why a model cannot be trained even one image at a time, with that image's activations in half precision."""
    if limit is None or (least := _state_bytes(candidate) + 2 * candidate.counts.activations) <= limit:
        return None
    size = quantity(candidate.params)
    return f"training {size} parameters takes {least / 1e9:,.1f} GB or more, and a trial can have {limit / 1e9:,.1f} GB"


@contextmanager
def if_out_of_memory(message: str) -> Iterator[None]:
    """Raises RunFailed with this in place of the allocator's error."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunFailed(message) from None
