"""Adaptive max pooling, which ONNX lacks, in operations that it has."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

DIMENSIONS = {F.adaptive_max_pool1d: 1, F.adaptive_max_pool2d: 2, F.adaptive_max_pool3d: 3}
MAX_POOLS = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}


def _adaptive_max_pool(
    dimensions: int, input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Tensor:
    """Lays the windows side by side, each filled up with its last element, so that a plain pooling takes them."""
    sizes = [output_size] * dimensions if isinstance(output_size, int) else output_size
    kernel = []
    for axis, size in enumerate(sizes, input.ndim - dimensions):
        length = input.shape[axis]
        count = size or length
        windows = [(at * length // count, math.ceil((at + 1) * length / count)) for at in range(count)]
        kernel.append(width := max(end - start for start, end in windows))
        if length % count:
            index = [min(start + step, end - 1) for start, end in windows for step in range(width)]
            input = input.index_select(axis, torch.tensor(index))
    return MAX_POOLS[dimensions](input, kernel)


class PlainPooling(TorchFunctionMode):
    """Inside it, a network's adaptive max pooling takes that form. One that returns indices is another function."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DIMENSIONS:
            return _adaptive_max_pool(DIMENSIONS[func], *args, **kwargs or {})
        return func(*args, **kwargs or {})
