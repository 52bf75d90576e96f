"""How much memory a trial takes, and which models cannot fit."""

from ablate.analysis.formatting import quantity
from ablate.plan.candidate import Candidate

CONTEXT_BYTES = 750_000_000  # allowed for a process's CUDA context, which torch's allocator does not count
PROCESS_BYTES = 2 * CONTEXT_BYTES  # with the libraries' workspaces


def _state_bytes(candidate: Candidate) -> int:
    """Weights, gradients and two moments."""
    return 16 * candidate.counts.params - 12 * candidate.counts.frozen


def training_bytes(candidate: Candidate) -> int:
    """On a GPU, with a batch's activations at fp32, which leaves room for temporaries."""
    return PROCESS_BYTES + _state_bytes(candidate) + 4 * candidate.counts.activations * candidate.train.batch_size


def too_large(candidate: Candidate, limit: int | None) -> str | None:
    """Why a model cannot be trained even one image at a time, with that image's activations in half precision."""
    if limit is None or (least := _state_bytes(candidate) + 2 * candidate.counts.activations) <= limit:
        return None
    size = quantity(candidate.params)
    return f"training {size} parameters takes {least / 1e9:,.1f} GB or more, and a trial can have {limit / 1e9:,.1f} GB"


def allocator_fraction(share: float, card_bytes: int) -> float:
    """What torch may take of a card, so that a trial which outgrows its share fails, and not its neighbour."""
    return 1.0 if share == 1 else max(share - CONTEXT_BYTES / card_bytes, share / 2)
