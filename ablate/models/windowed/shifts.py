"""Shifts: where each token lies when a map is cut into windows.

A shift gets the [H, W] grid of token numbers, already padded right and bottom to whole windows with PADDING. It
returns a new grid of whole windows that holds each token once. It may return a second grid of regions: two tokens of
a window then mix only if their regions are equal.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.models.windowed.specs import BlockSpec

PADDING = -1


def none(tokens: Tensor, spec: BlockSpec) -> Tensor:
    return tokens


def pad(tokens: Tensor, spec: BlockSpec) -> Tensor:
    """Swin-MLP's shift: (n + 1)² windows, of which the outer ones are partly padding."""
    (rows, columns), (down, across) = spec.window, spec.offset
    return F.pad(tokens, (-across % columns, across, -down % rows, down), value=PADDING)


def cyclic(tokens: Tensor, spec: BlockSpec) -> Tensor:
    return tokens.roll([-offset for offset in spec.offset], dims=(0, 1))


def mask(tokens: Tensor, spec: BlockSpec) -> tuple[Tensor, Tensor]:
    """Swin's shift: n² windows, in which tokens that wrapped around an edge keep to themselves."""
    wraps_down = torch.arange(tokens.shape[0]) < spec.offset[0]
    wraps_across = torch.arange(tokens.shape[1]) < spec.offset[1]
    return cyclic(tokens, spec), cyclic(2 * wraps_down[:, None] + wraps_across, spec)
