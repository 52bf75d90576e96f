"""How long a model takes to answer."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ablate.models.export.runtime import INPUT, open_session
from ablate.models.kernel_switch import kernels_allowed
from ablate.store.records import Timing

WARM_UP = (3, 0.1)  # at least so many calls, and so many seconds
MEASURED = (30, 0.5)


def _timed(call: Callable[[], object], batch_size: int) -> Timing:
    def run(calls: int, seconds: float) -> np.ndarray:
        times = [time.perf_counter()]
        while len(times) <= calls or times[-1] - times[0] < seconds:
            call()
            times.append(time.perf_counter())
        return np.diff(times)

    run(*WARM_UP)
    seconds = run(*MEASURED)
    median, p95 = 1000 * np.percentile(seconds, [50, 95])
    return Timing(median_ms=median, p95_ms=p95, images_per_second=batch_size / seconds.mean())


@torch.no_grad()
@kernels_allowed(False)
def timing_of(net: nn.Module, images: Tensor) -> Timing:
    """In the plain form, which any PyTorch runs. Outside a graph, a kernel's launch would outweigh what it saves."""

    def call() -> None:
        net(images)
        if images.is_cuda:
            torch.cuda.synchronize(images.device)

    return _timed(call, len(images))


def onnx_timing_of(file: Path, images: Tensor, threads: int) -> Timing:
    session, inputs = open_session(file, threads), {INPUT: images.numpy()}
    try:
        return _timed(lambda: session.run(None, inputs), len(images))
    except Exception as error:
        if "Failed to allocate memory" not in str(error):  # onnxruntime has no class for it
            raise
        raise MemoryError from error
