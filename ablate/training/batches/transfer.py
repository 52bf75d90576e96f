"""Copies from the host that do not wait for the device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

TYPES = {np.dtype(name): getattr(torch, name) for name in ("bool", "float32", "int64")}


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """Doubles arrive as float32. A copy from pageable memory would wait for the GPU's queue, so it is pinned first."""
    tensor = torch.from_numpy(_single(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _single(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float64 else values


class Parcel:
    """A batch's small arrays, which go to the device in one copy."""

    ALIGNMENT = 8  # bytes, of the widest type

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._arrived: list[Tensor] = []

    def add(self, values: np.ndarray) -> Callable[[], Tensor]:
        """Once the parcel is sent, the result gives these values on the device."""
        place = len(self._arrays)
        self._arrays.append(_single(values))
        return lambda: self._arrived[place]

    def send(self, device: torch.device) -> None:
        parts = [array.tobytes() + bytes(-array.nbytes % self.ALIGNMENT) for array in self._arrays]
        packed, start = send(np.frombuffer(bytearray().join(parts), np.uint8), device), 0
        for array, part in zip(self._arrays, parts, strict=True):
            values = packed[start : start + array.nbytes].view(TYPES[array.dtype])
            self._arrived.append(values if array.ndim == 1 else values.view(array.shape))
            start += len(part)
