"""Muon's step directions: the nearest orthogonal matrices, by Newton-Schulz iteration."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Jordan's Newton-Schulz polynomial. Five rounds take singular values from 0.002 and above to between 0.68 and 1.21.
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """[n, rows, columns], with each matrix's singular values moved close to 1. Zeros stay zeros."""
    if matrices.shape[1] > matrices.shape[2]:  # so that the Gram matrix is the smaller one
        return orthogonalise(matrices.mT).mT
    a, b, c = QUINTIC
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_(min=1e-12)
    if x.is_cpu and x.shape[2] >= 4 * x.shape[1]:
        return torch.bmm(_whitener(torch.bmm(x, x.mT)), x)
    for _ in range(ROUNDS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _whitener(gram: Tensor) -> Tensor:
    """The product of all rounds' factors, from x @ x.T alone.

    It spares a long matrix most of the work, but needs full fp32, which a GPU's TF32 products do not give.
    """
    a, b, c = QUINTIC
    product = None
    for rounds_left in reversed(range(ROUNDS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else torch.bmm(factor, product)
        if rounds_left:
            gram = factor @ gram @ factor
    assert product is not None
    return product


class Directions:
    """Orthogonalises stacks of matrices, and gives each row a length of 1. Both ends are flat, stack after stack.

    Matrices of several shapes are laid on their long side and padded with zeros, which stay zeros. So one run of
    products serves them all.
    """

    def __init__(self, stacks: Sequence[tuple[int, int, int]], device: torch.device) -> None:
        """`stacks` has the [n, rows, columns] of each."""
        counts, shapes = [n for n, *_ in stacks], [(rows, columns) for _, rows, columns in stacks]
        self._pads = len(set(shapes)) > 1
        if not self._pads:
            self._shape = torch.Size([sum(counts), *shapes[0]])
            return
        self._shape = torch.Size([sum(counts), max(map(min, shapes)), max(map(max, shapes))])
        slots = torch.arange(self._shape.numel(), device=device).view(self._shape).split(counts)
        places, turned = [], []
        for slot, (rows, columns) in zip(slots, shapes, strict=True):
            places.append((slot.mT if rows > columns else slot)[:, :rows, :columns].flatten())
            turned.append(torch.full((len(slot), 1, 1), rows > columns, device=device))
        self._places, self._is_turned = torch.cat(places), torch.cat(turned)

    def __call__(self, flat: Tensor) -> Tensor:
        if not self._pads:
            return F.normalize(orthogonalise(flat.view(self._shape)), dim=2).flatten()
        x = orthogonalise(flat.new_zeros(self._shape.numel()).index_copy_(0, self._places, flat).view(self._shape))
        lengths = torch.where(self._is_turned, x.norm(dim=1, keepdim=True), x.norm(dim=2, keepdim=True))
        return (x / lengths.clamp_(min=1e-12)).take(self._places)
