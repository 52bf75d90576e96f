"""ConvNeXt's token mixer: a depthwise convolution."""

import torch.nn.functional as F
from torch import Tensor, nn

from ablate.models.windowed.block import Block
from ablate.models.windowed.specs import BlockSpec


class DepthwiseConv(nn.Conv2d):
    """[B, H, W, C] to the same shape. An even kernel reaches one token further down and right than up and left."""

    starts_with_product = True

    def __init__(self, spec: BlockSpec) -> None:
        rows, columns = spec.window
        padding = (rows - 1) // 2, (columns - 1) // 2
        super().__init__(spec.width, spec.width, spec.window, padding=padding, groups=spec.width)
        self.extra_padding = 0, 0, 0, 1 - columns % 2, 0, 1 - rows % 2

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, self.extra_padding) if any(self.extra_padding) else x
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def block(spec: BlockSpec) -> Block:
    return Block(spec, DepthwiseConv(spec))
