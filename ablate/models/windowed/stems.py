"""Stems: from images [B, channels, H, W], padded to whole patches, to one token for each patch."""

import torch.nn.functional as F
from torch import Tensor, nn

from ablate.models.windowed.layers import build_act, build_norm
from ablate.models.windowed.specs import BlockSpec


class Patches(nn.Conv2d):
    def __init__(self, spec: BlockSpec, channels: int, patch_size: int) -> None:
        super().__init__(channels, spec.width, patch_size, patch_size)
        self.map_size = spec.map_size

    def forward(self, images: Tensor) -> Tensor:
        (rows, columns), side = self.map_size, self.stride[0]
        # The patches do not overlap, so the convolution is one matrix product, which is faster at these sizes.
        patches = images.reshape(-1, images.shape[1], rows, side, columns, side).permute(0, 2, 4, 1, 3, 5)
        return F.linear(patches.flatten(3).flatten(1, 2), self.weight.flatten(1), self.bias)


class ConvStem(nn.Module):
    """A convolution for each prime factor of the patch size, and at least two. Each doubles the width."""

    def __init__(self, spec: BlockSpec, channels: int, patch_size: int) -> None:
        super().__init__()
        strides = _prime_factors(patch_size)
        strides += [1] * (2 - len(strides))
        widths = [max(spec.width >> later, 1) for later in reversed(range(len(strides)))]
        reaches = [max(stride - 1, 1) for stride in strides]  # 3×3, or wider where that would skip pixels
        self.convs = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 2 * reach + 1, stride, padding=reach)
            for inputs, outputs, stride, reach in zip([channels, *widths], widths, strides, reaches, strict=False)
        )
        self.between = nn.ModuleList(nn.Sequential(build_norm(spec, n), build_act(spec, n)) for n in widths[:-1])

    def forward(self, x: Tensor) -> Tensor:
        for conv, between in zip(self.convs, self.between, strict=False):
            x = between(conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.convs[-1](x).permute(0, 2, 3, 1)


def _prime_factors(number: int) -> list[int]:
    least = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [least, *_prime_factors(number // least)] if least else []
