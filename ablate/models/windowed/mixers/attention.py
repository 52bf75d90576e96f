"""Window attention with a learned relative position bias. Its Triton kernel is in `../kernels/attention.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.models.windowed.block import Block
from ablate.models.windowed.kernels.choice import fits_kernel, is_trusted, kernels_wanted
from ablate.models.windowed.layers import linear
from ablate.models.windowed.mixers.groups import Groups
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
    starts_with_product = True
    mask: Tensor | None
    table: Tensor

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
            self.positions = Groups(relative_positions(spec).flatten()) if spec.relative_position else None
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("table", layout.table, persistent=False)
        self.geometry = spec.map_size, spec.window, spec.shift, spec.heads
        if self.positions is not None:
            self.bias_table = nn.Parameter(torch.randn(len(self.positions), spec.heads) * 0.02)

    def _bias(self) -> Tensor | None:
        """[heads, N, N]"""
        if self.positions is None:
            return None
        return self.positions.spread(self.bias_table.t()).view(-1, self.tokens, self.tokens)

    def _attend(self, qkv: Tensor, bias: Tensor | None) -> Tensor:
        """`qkv` is [3, B, windows × heads, N, d]."""
        if self.mask is not None:
            bias = self.mask if bias is None else bias + self.mask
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

    def plain(self, qkv: Tensor, bias: Tensor | None) -> Tensor:
        """[B, tokens, 3C] to [B, tokens, C], with or without the tokens of padding."""
        padded = with_padding(qkv[:, None], self.count * self.tokens)
        windows = self.to_windows.split(padded)
        windows = windows.view(3, -1, self.count * self.heads, self.tokens, windows.shape[-1])
        mixed = self.from_windows.join(self._attend(windows, bias), padded[..., : qkv.shape[2] // 3])
        return mixed[:, : qkv.shape[1]] if padded.shape[1] > qkv.shape[1] else mixed

    def _by_kernel(self, qkv: Tensor, bias: Tensor | None) -> Tensor:
        from ablate.models.windowed.kernels.attention import window_attention

        return window_attention(qkv, bias, self.table, self.heads)

    def before_projection(self, x: Tensor) -> tuple[Tensor, nn.Module]:
        """With the kernel, which needs no padding."""
        qkv, bias = self.qkv(x.flatten(1, 2)), self._bias()
        bias = None if bias is None else bias.float()
        fits = fits_kernel(self.table)
        trusted = fits and is_trusted("attention", self._by_kernel, self.plain, [qkv], [bias], self.geometry)
        return (self._by_kernel if trusted else self.plain)(qkv, bias).unflatten(1, x.shape[1:3]), self.proj

    def forward(self, x: Tensor) -> Tensor:
        if kernels_wanted(x):
            return self.proj(self.before_projection(x)[0])
        qkv = self.qkv(with_padding(x, self.count * self.tokens))
        return without_padding(self.proj(self.plain(qkv, self._bias())), x)


def block(spec: BlockSpec) -> Block:
    return Block(spec, Attention(spec))
