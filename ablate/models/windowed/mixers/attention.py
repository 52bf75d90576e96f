"""Window attention with a learned relative position bias."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.models.windowed.block import Block
from ablate.models.windowed.layers import linear
from ablate.models.windowed.specs import BlockSpec
from ablate.models.windowed.windows import Windows, lay_out, with_padding, without_padding

FUSED_MULTIPLE = 8  # of channels in a head; with any other count, CUDA's fused kernels give way to a slow one in fp32


def fused_attention(qkv: Tensor, bias: Tensor | None) -> Tensor:
    """`qkv` is [3, B, heads, N, d]. Channels of zeros make up the size of a head, and add nothing to any product."""
    size = qkv.shape[-1]
    missing = -size % FUSED_MULTIPLE
    q, k, v = F.pad(qkv, (0, missing)) if missing else qkv
    mixed = F.scaled_dot_product_attention(q, k, v, bias, scale=size**-0.5)
    return mixed[..., :size] if missing else mixed


def relative_positions(spec: BlockSpec) -> Tensor:
    """[N, N]: each pair's row in the bias table. A class token has three rows of its own at the end."""
    rows, columns = spec.window
    place = (torch.arange(rows)[:, None] * (2 * columns - 1) + torch.arange(columns)).flatten()
    index = place[:, None] - place + place[-1]
    if spec.class_token:
        offsets = (2 * rows - 1) * (2 * columns - 1)
        index = F.pad(index, (1, 0, 1, 0))
        index[0], index[:, 0], index[0, 0] = offsets, offsets + 1, offsets + 2
    return index


class Attention(nn.Module):
    positions: Tensor | None
    mask: Tensor | None

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        layout = lay_out(spec)
        self.heads, (self.count, self.tokens) = spec.heads, layout.slots.shape
        self.qkv, self.proj = linear(spec.width, 3 * spec.width), linear(spec.width, spec.width)
        with torch.device("cpu"):
            # `qkv` gives a row for each token, part and head. These orders gather the rows of each window.
            slots, heads = layout.slots[:, None], torch.arange(spec.heads)[:, None]
            parts = torch.arange(3).view(3, 1, 1, 1)
            rows = (slots * 3 + parts) * spec.heads + heads
            self.to_windows = Windows(rows.view(3, -1))  # [3, B, windows, heads, N]
            self.from_windows = Windows((slots * spec.heads + heads).view(1, -1))  # [B, windows, heads, N]
            mask = torch.where(layout.allowed, 0.0, -torch.inf)[:, None] if layout.masked else None
            positions = relative_positions(spec) if spec.relative_position else None
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("positions", positions, persistent=False)
        if positions is not None:
            self.bias_table = nn.Parameter(torch.randn(int(positions.max()) + 1, spec.heads) * 0.02)

    def _bias(self) -> Tensor | None:
        """The position bias and the mask in one tensor, [windows or 1, heads or 1, N, N]."""
        if self.positions is None:
            return self.mask
        bias = self.bias_table.t().index_select(1, self.positions.flatten()).view(1, -1, self.tokens, self.tokens)
        return bias if self.mask is None else bias + self.mask

    def _attend(self, qkv: Tensor) -> Tensor:
        """`qkv` is [3, B, windows × heads, N, d]."""
        bias = self._bias()
        if bias is not None:
            bias = bias.to(qkv.dtype).expand(self.count, self.heads, -1, -1).reshape(1, -1, self.tokens, self.tokens)
        if qkv.is_cuda:
            return fused_attention(qkv, bias)
        q, k, v = qkv
        if bias is None:
            return F.scaled_dot_product_attention(q, k, v)
        # The CPU's fused kernel gives the bias no gradient, and its fallback copies more than this does.
        scores = torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5)
        return scores.softmax(-1) @ v

    def forward(self, x: Tensor) -> Tensor:
        padded = with_padding(x, self.count * self.tokens)
        qkv = self.to_windows.split(self.qkv(padded))
        qkv = qkv.view(3, -1, self.count * self.heads, self.tokens, qkv.shape[-1])
        return without_padding(self.proj(self.from_windows.join(self._attend(qkv), padded)), x)


def block(spec: BlockSpec) -> Block:
    return Block(spec, Attention(spec))
