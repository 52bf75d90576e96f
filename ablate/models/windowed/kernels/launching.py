"""How every kernel is declared and launched, so that few variants of it are compiled.

Sizes reach a kernel at run time. Only its tiles, which are powers of two, and its rows' alignment are compiled in.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

ALIGNMENTS = (8, 4, 1)  # in values; 8 of half precision are the widest load
SHORTEST_RUN = 2  # of a program's loop, so that the check on a few images goes round it


def kernel(function: Callable[..., None]) -> Any:
    """Triton would compile one variant for an integer that is 1, one for a multiple of 16 and one for the rest."""
    integers = [name for name, each in inspect.signature(function).parameters.items() if each.annotation is int]
    return triton.jit(function, do_not_specialize=integers)


def tile(size: int, least: int) -> int:
    return max(triton.next_power_of_2(size), least)


def aligned(channels: int) -> dict[str, int]:
    """A kernel multiplies these again, and so its compiler knows that whole vectors can be loaded."""
    alignment = next(each for each in ALIGNMENTS if channels % each == 0)
    return {"vectors": channels // alignment, "ALIGNMENT": alignment}


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **named: Any) -> None:
    with torch.cuda.device_of(first):  # Triton launches on the current card
        kernel[grid](first, *arguments, **named)
