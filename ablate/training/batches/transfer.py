"""Copies from the host that do not wait for the device."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

Arrays = dict[str, np.ndarray]
Tensors = dict[str, Tensor]


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the GPU's queue, so the values are pinned first."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def send_together(groups: dict[Hashable, Arrays], device: torch.device) -> dict[Hashable, Tensors]:
    """Many small arrays in two copies: the integers as int64, and the others as float32."""
    arrived: dict[Hashable, Tensors] = {group: {} for group in groups}
    named = [(group, name, array) for group, arrays in groups.items() for name, array in arrays.items()]
    for dtype, kinds in ((np.int64, "biu"), (np.float32, "f")):
        if alike := [(group, name, array) for group, name, array in named if array.dtype.kind in kinds]:
            packed = send(np.concatenate([array.ravel() for *_, array in alike], dtype=dtype), device)
            parts = packed.split_with_sizes([array.size for *_, array in alike])
            for (group, name, array), part in zip(alike, parts, strict=True):
                arrived[group][name] = part if array.ndim == 1 else part.view(array.shape)
    return arrived
