"""Swin-MLP's token mixer: per head, one learned N×N matrix and N biases over the tokens of a window."""

import torch
from torch import Tensor, nn

from ablate.architecture import BlockSpec
from ablate.models.block import Block
from ablate.models.windows import Windows, lay_out, with_padding, without_padding


class SpatialMlp(nn.Module):
    allowed: Tensor | None

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        layout, tokens = lay_out(spec), spec.window_tokens
        self.slots = layout.slots.numel()
        bound = tokens**-0.5  # as the grouped Conv1d of the original starts
        self.weight = nn.Parameter(torch.empty(spec.heads, tokens, tokens).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(spec.heads, tokens).uniform_(-bound, bound))
        rows = layout.slots * spec.heads + torch.arange(spec.heads, device="cpu")[:, None, None]
        self.windows = Windows(rows.view(-1, 1))  # [heads, windows, N, B]
        self.register_buffer("allowed", layout.allowed if layout.masked else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        heads, tokens = self.bias.shape
        count = self.slots // tokens
        # With the batch in the columns, each window has a matrix of its own, so a mask costs no pass over the data.
        weight = self.weight[:, None].expand(-1, count, -1, -1)
        weight = weight if self.allowed is None else weight * self.allowed
        bias = self.bias[:, None].expand(-1, count, -1).reshape(-1, tokens, 1)
        padded = with_padding(x, self.slots)
        windows = self.windows.split(padded).view(heads * count, tokens, -1)
        mixed = torch.baddbmm(bias, weight.reshape(-1, tokens, tokens), windows)
        return without_padding(self.windows.join(mixed, padded), x)


def block(spec: BlockSpec) -> Block:
    return Block(spec, SpatialMlp(spec))
