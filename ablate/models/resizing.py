"""`model.input_size`: the network resizes its own input, so training, timing and an export cannot disagree."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from ablate.study.values import Size


@dataclass(frozen=True)
class Resize:
    """A forward pre-hook, which leaves the network's class and the names of its weights as they are."""

    size: Size

    def __call__(self, net: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        images, *rest = inputs
        if images.shape[2:] != self.size:
            shrinks = any(new < old for new, old in zip(self.size, images.shape[2:], strict=True))
            images = F.interpolate(images, self.size, mode="bilinear", antialias=shrinks)
        return images, *rest
