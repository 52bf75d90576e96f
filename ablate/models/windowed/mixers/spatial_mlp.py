"""Swin-MLP's token mixer: per head, one learned N×N matrix and N biases over the tokens of a window.

`SpatialMlp.plain` is the whole of it in PyTorch. Its Triton kernel is in `../kernels/spatial_mlp.py`.
"""

import torch
from torch import Tensor, nn

from ablate.models.windowed.block import Block
from ablate.models.windowed.kernels.choice import fits_kernel, is_trusted, kernels_wanted, product_dtype
from ablate.models.windowed.specs import BlockSpec
from ablate.models.windowed.windows import Windows, lay_out


class SpatialMlp(nn.Module):
    starts_with_product = True
    allowed: Tensor
    table: Tensor

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        layout, tokens, real = lay_out(spec), spec.window_tokens, spec.map_size[0] * spec.map_size[1]
        bound = tokens**-0.5  # PyTorch's initialisation for a grouped Conv1d
        self.weight = nn.Parameter(torch.empty(spec.heads, tokens, tokens).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(spec.heads, tokens).uniform_(-bound, bound))
        rows = layout.slots * spec.heads + torch.arange(spec.heads, device="cpu")[:, None, None]
        self.windows = Windows(rows.view(-1, 1), real * spec.heads)  # [heads, windows, N, B]
        # A slot of padding has weight zero both ways and no bias, so it need not be filled with zeros.
        self.register_buffer("allowed", layout.allowed & (layout.slots < real)[:, None], persistent=False)
        self.register_buffer("table", layout.table, persistent=False)
        self.geometry = spec.map_size, spec.window, spec.shift

    def plain(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # With the batch in the columns, each window has a matrix of its own, so a mask costs no pass over the data.
        weight = (weight[:, None] * self.allowed).flatten(0, 1)  # [heads × windows, N, N]
        bias = (bias[:, None] * self.allowed.diagonal(0, 1, 2)).view(len(weight), -1, 1)
        windows = self.windows.split(x).view(*weight.shape[:2], -1)
        return self.windows.join(torch.baddbmm(bias, weight, windows), x)

    def _by_kernel(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        from ablate.models.windowed.kernels.spatial_mlp import spatial_mlp

        return spatial_mlp(x, weight, bias, self.table)

    def forward(self, x: Tensor) -> Tensor:
        if kernels_wanted(x) and fits_kernel(self.table):
            tokens, weights = x.flatten(1, 2).to(product_dtype(x)), (self.weight.float(), self.bias.float())
            if is_trusted("spatial MLP", self._by_kernel, self.plain, [tokens], weights, self.geometry):
                return self._by_kernel(tokens, *weights).view(x.shape)
        return self.plain(x, self.weight, self.bias)


def block(spec: BlockSpec) -> Block:
    return Block(spec, SpatialMlp(spec))
