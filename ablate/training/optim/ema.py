"""`train.ema`: an exponential moving average of the weights, and of BatchNorm's statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ablate.models.batch_norm import batch_norms


class WeightAverage:
    """The sums start from zero and are divided by their total weight, as Adam's are. So the initial weights have no
    part in it, however short the run, and no update depends on the step's number, which a graph would freeze."""

    def __init__(self, net: nn.Module, decay: float, frozen_norms: list[nn.Module]) -> None:
        norms = [layer for layer in batch_norms(net) if layer not in frozen_norms]
        self._tensors: list[Tensor] = [parameter for parameter in net.parameters() if parameter.requires_grad]
        self._tensors += [each for layer in norms for each in layer.buffers(recurse=False) if each.is_floating_point()]
        self._one, self._decay = torch.ones((), device=self._tensors[0].device), decay
        self.sums = [torch.zeros_like(each) for each in (*self._tensors, self._one)]  # the last is the total weight

    @torch.no_grad()
    def update(self) -> None:
        torch._foreach_lerp_(self.sums, [*self._tensors, self._one], 1 - self._decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The network has the averages inside, at its own addresses. It needs no copy, which not every one allows."""
        with torch.no_grad():
            trained = [each.clone() for each in self._tensors]
            torch._foreach_copy_(self._tensors, torch._foreach_div(self.sums[:-1], self.sums[-1]))
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self._tensors, trained)
