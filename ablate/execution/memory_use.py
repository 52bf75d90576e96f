"""How much memory a trial takes, and which models cannot fit."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ablate.analysis.formatting import quantity
from ablate.errors import RunFailed
from ablate.plan.candidate import Candidate

CONTEXT_BYTES = 750_000_000  # allowed for a process's CUDA context, which torch's allocator does not count
PROCESS_BYTES = 2 * CONTEXT_BYTES  # with the libraries' workspaces


def _state_bytes(candidate: Candidate) -> int:
    """Weights, gradients and two moments."""
    return 16 * candidate.counts.params - 12 * candidate.counts.frozen


def working_bytes(candidate: Candidate, images: int) -> int:
    """With the activations of a pass over so many images, in fp32."""
    return _state_bytes(candidate) + 4 * candidate.counts.activations * images


def training_bytes(candidate: Candidate) -> int:
    """On a GPU, where activations in half precision leave room for temporaries."""
    return PROCESS_BYTES + working_bytes(candidate, candidate.train.batch_size)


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
