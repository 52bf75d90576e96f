"""The nearest orthogonal matrices, by Newton-Schulz iteration."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Jordan's Newton-Schulz polynomial. Five rounds take singular values from 0.002 and above to between 0.68 and 1.21.
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 5
STRIP, STRIPS_FROM = 128, 2048  # a strip's width, and the long side from which strips repay their copies


class NewtonSchulz:
    """Moves the singular values of [n, rows, columns] close to 1, from a Frobenius norm of 1. Zeros stay zeros.

    `runs` splits the rounds into those that follow from one Gram matrix. A longer run spares a long matrix more work,
    but each round in it multiplies the Gram matrix's rounding error by 12.
    """

    def __init__(self, short_side: int, runs: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self._runs, self._constant = runs, QUINTIC[0] * torch.eye(short_side, dtype=dtype, device=device)

    def __call__(self, x: Tensor) -> Tensor:
        for rounds in self._runs:
            if x.shape[1] > x.shape[2]:  # so that the Gram matrix is the smaller one
                x = torch.bmm(x, self._whitener(_gram(x.mT), rounds).mT)
            else:
                x = torch.bmm(self._whitener(_gram(x), rounds), x)
        return x

    def _whitener(self, gram: Tensor, rounds: int) -> Tensor:
        """The product of these rounds' factors, from x @ x.T alone."""
        _, b, c = QUINTIC
        factor = torch.add(self._constant, gram, alpha=b).baddbmm_(gram, gram, alpha=c)
        if rounds == 1:
            return factor
        return torch.bmm(self._whitener(torch.bmm(torch.bmm(factor, gram), factor), rounds - 1), factor)


def _gram(x: Tensor) -> Tensor:
    """x @ x.T. For a large matrix, a CPU computes the lower half strip by strip, and mirrors it."""
    count, rows, columns = x.shape
    if not x.is_cpu or rows <= STRIP or columns < STRIPS_FROM:
        return torch.bmm(x, x.mT)
    grams = x.new_empty(count, rows, rows)
    for matrix, gram in zip(x, grams, strict=True):
        for start in range(0, rows, STRIP):
            end = start + STRIP
            gram[start:, start:end] = strip = matrix[start:] @ matrix[start:end].T
            gram[start:end, end:] = strip[STRIP:].T
    return grams
