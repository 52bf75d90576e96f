"""Between two stages: from [B, H, W, C] to [B, ⌈H/2⌉, ⌈W/2⌉, width]. Each ends in one linear map of 2×2 tokens."""

import torch.nn.functional as F
from torch import Tensor, nn

from ablate.models.windowed.kernels.fusing import add_and_norm
from ablate.models.windowed.layers import build_norm, linear
from ablate.models.windowed.specs import BlockSpec


def _joined(x: Tensor) -> Tensor:
    """Each 2×2 tokens as one of 4C channels, with zeros right and bottom of an odd map."""
    if x.shape[1] % 2 or x.shape[2] % 2:
        x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
    return x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5).flatten(3)  # rows change fastest


class Downsample(nn.Module):
    def __init__(self, norm: nn.Module, reduction: nn.Linear) -> None:
        super().__init__()
        self.norm, self.reduction = norm, reduction

    def _normed(self, x: Tensor) -> Tensor:
        return add_and_norm(x, None, self.norm, for_product=True)[1]


class PatchMerging(Downsample):
    def __init__(self, spec: BlockSpec, width: int) -> None:
        super().__init__(build_norm(spec, 4 * spec.width), linear(4 * spec.width, width, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.reduction(self._normed(_joined(x)))


class StridedConv(Downsample):
    """Its 2×2 patches do not overlap, so the convolution is one matrix product."""

    def __init__(self, spec: BlockSpec, width: int) -> None:
        super().__init__(build_norm(spec), linear(4 * spec.width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.reduction(_joined(self._normed(x)))


class AveragePool(Downsample):
    def __init__(self, spec: BlockSpec, width: int) -> None:
        super().__init__(build_norm(spec), linear(spec.width, width, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        means = F.avg_pool2d(x.permute(0, 3, 1, 2), 2, ceil_mode=True)
        return self.reduction(self._normed(means.permute(0, 2, 3, 1)))
