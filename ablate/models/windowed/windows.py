"""Cutting a map into windows. Shifting, partitioning and splitting heads are one precomputed gather."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.errors import InputError
from ablate.models.windowed.shifts import PADDING
from ablate.models.windowed.specs import BlockSpec
from ablate.registry import SHIFTS

CACHED_BATCH_SIZES = 4  # for training and for scoring, each with its short last batch


@dataclass(frozen=True)
class Layout:
    slots: Tensor  # [windows, N]: the token in each slot. Padding is numbered after the real tokens.
    regions: Tensor  # [windows, N]: slots of a window mix if these are equal. Each padding slot is alone.

    @property
    def allowed(self) -> Tensor:
        """[windows, N, N]"""
        return self.regions[:, :, None] == self.regions[:, None, :]

    @property
    def masked(self) -> bool:
        return bool((self.regions != self.regions[:, :1]).any())

    @property
    def table(self) -> Tensor:
        """[windows, 2, N]: the slots and their regions, as the kernels read them."""
        return torch.stack([self.slots, self.regions], 1).int()


def lay_out(spec: BlockSpec) -> Layout:
    with torch.device("cpu"):  # also while a model is built without weights, on the meta device
        if spec.class_token:
            slots = torch.arange(spec.window_tokens)[None]
            return Layout(slots, torch.zeros_like(slots))
        (height, width), (rows, columns) = spec.map_size, spec.window
        count = height * width
        grid = F.pad(torch.arange(count).view(height, width), (0, -width % columns, 0, -height % rows), value=PADDING)
        shifted = SHIFTS[spec.shift](grid, spec)
        grid, regions = shifted if isinstance(shifted, tuple) else (shifted, torch.zeros_like(shifted))
        whole = grid.ndim == 2 and regions.shape == grid.shape and not (len(grid) % rows or grid.shape[1] % columns)
        if not whole or not torch.equal(grid[grid != PADDING].sort().values, torch.arange(count)):
            raise InputError(f"the shift {spec.shift!r} must return a grid of whole windows with each token once")
        slots, regions = (
            cells.long().unfold(0, rows, rows).unfold(1, columns, columns).reshape(-1, rows * columns).clone()
            for cells in (grid, regions)
        )
        padding = slots == PADDING
        spare = torch.arange(int(padding.sum()))
        slots[padding], regions[padding] = count + spare, regions.max() + 1 + spare
        return Layout(slots, regions)


class _Permute(torch.autograd.Function):
    """Reorder rows. The gradient is the inverse gather, which is cheaper than autograd's scatter-add."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.saved_tensors[0]), None, None


class Windows(nn.Module):
    """Moves tokens into windows and back.

    A token is `parts` rows (its heads, say). Windows come as [*outer, B, *inner, row], where `order`, of the shape
    [outer, inner], gives the row of the image that goes to each place. If an image has only `rows` rows, the places
    of later ones get an arbitrary row, and so do their gradients: the caller must give them no weight.
    """

    order: Tensor
    place: Tensor

    def __init__(self, order: Tensor, rows: int | None = None) -> None:
        super().__init__()
        self.rows = rows or order.numel()
        self.register_buffer("order", order.clamp(max=self.rows - 1), persistent=False)
        self.register_buffer("place", order.flatten().argsort()[: self.rows], persistent=False)
        self._cached: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """The cache is no part of its state: it only grows, and so is safe under a graph."""
        return super().__getstate__() | {"_cached": {}}

    def _indices(self, batch: int) -> tuple[Tensor, Tensor]:
        cacheable = not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled()
        if cacheable and (batch, self.order.device) in self._cached:
            return self._cached[batch, self.order.device]
        inner, images = self.order.shape[1], torch.arange(batch, device=self.order.device)[:, None]
        order = self.order[:, None] + images * self.rows
        inverse = self.place // inner * (batch * inner) + self.place % inner + images * inner
        indices = order.flatten(), inverse.flatten()
        if cacheable and len(self._cached) < CACHED_BATCH_SIZES:  # none is ever evicted: a CUDA graph may read it
            self._cached[batch, self.order.device] = indices
        return indices

    def split(self, x: Tensor) -> Tensor:
        """[B, ..., C] to rows in the order [outer, B, inner]."""
        rows = x.reshape(-1, prod(x.shape[1:]) // self.rows)
        return _Permute.apply(rows, *self._indices(x.shape[0]))

    def join(self, windows: Tensor, like: Tensor) -> Tensor:
        """The inverse of `split`, in the shape of `like`."""
        rows = windows.reshape(-1, prod(like.shape[1:]) // self.rows)
        return _Permute.apply(rows, *reversed(self._indices(like.shape[0]))).view(like.shape)


def with_padding(x: Tensor, slots: int) -> Tensor:
    """[B, H, W, C] to [B, slots, C], with zeros after the real tokens."""
    x = x.flatten(1, 2)
    return F.pad(x, (0, 0, 0, slots - x.shape[1])) if slots > x.shape[1] else x


def without_padding(x: Tensor, like: Tensor) -> Tensor:
    tokens = like.shape[1] * like.shape[2]
    return (x[:, :tokens] if x.shape[1] > tokens else x).unflatten(1, like.shape[1:3])
