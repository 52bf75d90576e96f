"""When a trial is compiled, and for which batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import nn

SETTLING_STEPS = 64  # before the pace is taken: by then the device's queue is full
TIMED_SECONDS = 5
# Of the card's time that is left to the trial. Compiling takes a minute or so, in which all of the card's trials wait,
# and it adds little to the graph and the kernels.
WORTH_SECONDS = 900
MOST_VARIANTS = 256  # of one function, which all of a process's compiled trials share


class Compiler:
    _compiled: ClassVar[WeakSet["Compiler"]] = WeakSet()

    def __init__(self, net: nn.Module, setting: str, device: torch.device, clock: Callable[[], float]) -> None:
        """`setting` is `resources.compile`."""
        self._net, self._setting, self._clock = net, setting, clock
        self._is_deciding = setting == "always" or (setting == "auto" and device.type == "cuda")
        self._steps, self._settled = 0, 0.0
        self._usual_size = 0
        self.has_compiled = False

    def is_due(self, steps_left: int) -> bool:
        """Asked before each step that could be compiled."""
        if not self._is_deciding:
            return False
        if self._setting == "always":
            return True
        self._steps += 1
        if self._steps <= SETTLING_STEPS:
            self._settled = self._clock()
        elif (seconds := self._clock() - self._settled) > TIMED_SECONDS:
            self._is_deciding = False
            return seconds / (self._steps - SETTLING_STEPS) * steps_left > WORTH_SECONDS
        return False

    def compile(self) -> None:
        """For the size of the next pass."""
        if not self._compiled:  # what earlier trials left; a neighbour's graph would still need its own
            torch.compiler.reset()
        self._compiled.add(self)
        self._net.compile(dynamic=False)
        self.has_compiled, self._is_deciding = True, False

    def bypassed(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if self.has_compiled else nullcontext()

    def for_pass(self, size: int) -> AbstractContextManager[Any]:
        """Around a forward pass in training."""
        if self.has_compiled and not self._usual_size:
            self._usual_size = size
        if size != self._usual_size:  # one step an epoch is not worth a second compilation
            return self.bypassed()
        # Unasked for, compiling must not cost a trial, as on a machine with no C compiler. Left alone, torch
        # compiles the backward pass only when it runs, where an error can no longer be suppressed.
        settings, suppress = ExitStack(), self._setting == "auto"
        settings.enter_context(torch._dynamo.config.patch(suppress_errors=suppress, recompile_limit=MOST_VARIANTS))
        settings.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
        return settings
