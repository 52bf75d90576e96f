"""Copies from the host that do not wait for the device."""

import numpy as np
import torch
from torch import Tensor


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Doubles arrive as float32. A copy from pageable memory would wait for the GPU's queue, so it is pinned first."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values.astype(np.float32) if values.dtype == np.float64 else values)
    if device.type == "cuda":
        values = values.pin_memory()
    return values.to(device, non_blocking=True)
