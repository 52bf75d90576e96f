"""When a trial is compiled, and for which batches."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

TIMED_STEPS = 30
WORTH_SECONDS = 900  # of training left; compiling can take minutes


class Compiler:
    def __init__(self, net: nn.Module, setting: str, usual_size: int, device: torch.device) -> None:
        """`setting` is `resources.compile`. `usual_size` is the images in a pass, but for a short last one."""
        self._net, self._setting, self._usual_size = net, setting, usual_size
        self._is_deciding = setting == "auto" and device.type == "cuda"
        self._times: list[float] = []
        self.has_compiled = False
        if setting == "always":
            self.compile()

    def after_step(self, steps_left: int) -> None:
        if not self._is_deciding:
            return
        self._times.append(time.perf_counter())
        if len(self._times) == TIMED_STEPS:
            self._is_deciding = False
            if np.median(np.diff(self._times)) * steps_left > WORTH_SECONDS:
                self.compile()

    def compile(self) -> None:
        torch.compiler.reset()  # or a reused worker would reach the limit on recompilations
        self._net.compile(dynamic=False)
        self.has_compiled = True

    @contextmanager
    def for_batch(self, size: int) -> Iterator[None]:
        """Around a forward pass."""
        if not self.has_compiled:
            yield
        elif size != self._usual_size:  # one step an epoch is not worth a second graph
            with torch.compiler.set_stance("force_eager"):
                yield
        else:
            # Unasked for, compiling must not cost a trial, as on a machine with no C compiler. Left alone, torch
            # compiles the backward pass only when it runs, where an error can no longer be suppressed.
            with (
                torch._dynamo.config.patch(suppress_errors=self._setting == "auto"),
                torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            ):
                yield
