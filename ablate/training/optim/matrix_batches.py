"""Muon's steps for many matrices at once: which share their products, in what precision, and how they are laid out."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ablate.training.optim.orthogonalising import ROUNDS, NewtonSchulz

# Up to this short side, a product's time goes to launching it and to memory, so half precision gains little.
NARROW = 64
PADDING_LIMIT = 1e9  # multiply-accumulates that a GPU does in about the time that it takes to launch another batch
INDEX_LIMIT = 2**21  # elements of a padded batch up to which one scatter and one gather beat a few launches a shape
Shape = tuple[int, int]
Rate = float | Tensor  # a CUDA graph would freeze a number


def _enclosing(shapes: Iterable[Shape]) -> Shape:
    """The short and the long side that hold them all, in the multiples of 8 that tensor cores need."""
    short, long = (8 * math.ceil(max(sides) / 8) for sides in zip(*map(sorted, shapes), strict=True))
    return short, long


def batched(counts: Mapping[Shape, int]) -> list[list[Shape]]:
    """The shapes that are worth padding to one, on a GPU. `counts` has the number of matrices of each."""

    def work(shapes: list[Shape]) -> int:
        short, long = (max(side, NARROW) for side in _enclosing(shapes))
        return sum(counts[shape] for shape in shapes) * short**2 * (6 * long + 11 * short)  # in runs of 2, 2 and 1

    batches: list[list[Shape]] = []
    for shape in sorted(counts, key=sorted, reverse=True):
        waste = [work([*batch, shape]) - work(batch) - work([shape]) for batch in batches]
        if waste and min(waste) <= PADDING_LIMIT:
            batches[waste.index(min(waste))].append(shape)
        else:
            batches.append([shape])
    return batches


def _runs(short: int, long: int, dtype: torch.dtype, on_gpu: bool) -> tuple[int, ...]:
    """The cheapest split of the rounds that the products' precision allows. A GPU's fp32 may be TF32."""
    if long < 2 * short or (on_gpu and short <= NARROW):
        return (1,) * ROUNDS
    if not on_gpu and dtype.itemsize > 2:
        return (ROUNDS,)
    # In bf16 a run of three doubles the error. It must come last, as later rounds would diverge from an overshoot.
    return (2, 3) if not on_gpu and long >= 4 * short else (2, 2, 1)


class MatrixBatch:
    """Orthogonalises stacks of matrices in one run of products, and gives every row the same length.

    With `pads`, matrices of several shapes are turned the same way and padded with zeros, which stay zeros.
    """

    def __init__(
        self,
        counts: Mapping[Shape, int],
        pads: bool,
        dtype: torch.dtype,
        half: torch.dtype | None,
        device: torch.device,
    ) -> None:
        self._stacks = [torch.Size([count, *shape]) for shape, count in counts.items()]
        rows, columns = next(iter(counts))
        short, long = _enclosing(counts) if pads else sorted((rows, columns))
        self._shape = torch.Size([sum(counts.values()), *((long, short) if rows > columns else (short, long))])
        self._is_turned = [(stack[1] > stack[2]) != (rows > columns) for stack in self._stacks]
        self._has_padding = self._shape.numel() > sum(stack.numel() for stack in self._stacks)
        self._dtype = half if half and dtype == torch.float32 and short > NARROW else dtype
        runs = _runs(short, long, self._dtype, pads)
        self._orthogonalise = NewtonSchulz(short, runs, self._dtype, device)
        self._places = None
        if len(counts) > 1 and self._shape.numel() <= INDEX_LIMIT:
            places = self._slots(torch.arange(self._shape.numel(), device=device).view(self._shape))
            self._places = torch.cat([slot.flatten() for slot in places])
            turned = zip(places, self._is_turned, strict=True)
            self._turned = torch.cat([torch.full((len(slot), 1, 1), flag, device=device) for slot, flag in turned])

    def __call__(self, flat: Tensor, length: Rate) -> None:
        """`flat` holds stack after stack, and is overwritten."""
        if self._places is None:
            self._by_stack(flat, length)
        else:
            self._by_index(flat, length, self._places)

    def _by_stack(self, flat: Tensor, length: Rate) -> None:
        parts = flat.split([stack.numel() for stack in self._stacks])
        stacks = [part.view(stack) for part, stack in zip(parts, self._stacks, strict=True)]
        x = (flat.new_zeros if self._has_padding else flat.new_empty)(self._shape, dtype=self._dtype)
        for stack, slot in zip(stacks, self._slots(x), strict=True):
            torch.div(stack, _norm(stack, (1, 2), flat.dtype).clamp_(min=1e-12), out=slot)
        for stack, slot in zip(stacks, self._slots(self._orthogonalise(x)), strict=True):
            torch.div(slot, _norm(slot, 2, flat.dtype).clamp_(min=1e-12).div_(length), out=stack)

    def _by_index(self, flat: Tensor, length: Rate, places: Tensor) -> None:
        x = flat.new_zeros(self._shape.numel()).index_copy_(0, places, flat).view(self._shape)
        x = self._orthogonalise(x.div_(_norm(x, (1, 2), flat.dtype).clamp_(min=1e-12)).to(self._dtype))
        norms = torch.where(self._turned, _norm(x, 1, flat.dtype), _norm(x, 2, flat.dtype))
        torch.take(x / norms.clamp_(min=1e-12).div_(length), places, out=flat)

    def _slots(self, x: Tensor) -> list[Tensor]:
        """Each stack's view of the batch."""
        parts = zip(x.split([stack[0] for stack in self._stacks]), self._stacks, self._is_turned, strict=True)
        return [(part.mT if is_turned else part)[:, :rows, :columns] for part, (_, rows, columns), is_turned in parts]


def _norm(x: Tensor, dim: int | Shape, dtype: torch.dtype) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=dtype)
    return norm
