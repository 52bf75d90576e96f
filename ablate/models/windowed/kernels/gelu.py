"""GELU with the bias of the layer before it, whose gradient then needs no pass of its own over the widest tensor."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ablate.models.windowed.kernels.launching import SHORTEST_RUN, aligned, kernel, launch

PROGRAMS = 2048  # aimed at on the way back
ROWS, COLUMNS = 32, 64  # of a tile, at any width


@kernel
def _gelu(
    X: tl.tensor, BIAS: tl.tensor, Y: tl.tensor, DX: tl.tensor, SUMS: tl.tensor, rows: int, run: int, vectors: int,
    ALIGNMENT: tl.constexpr, R: tl.constexpr, C: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Y is written on the way forward, and holds the output's gradient on the way back."""
    width = vectors * ALIGNMENT
    down, across = tl.program_id(0) // tl.cdiv(width, C), tl.program_id(0) % tl.cdiv(width, C)
    channel = across * C + tl.arange(0, C)
    bias = tl.load(BIAS + channel, mask=channel < width, other=0.0).to(tl.float32)
    dbias = tl.zeros((R, C), tl.float32)
    for index in range(down * run, tl.minimum(down * run + run, tl.cdiv(rows, R))):
        row = index * R + tl.arange(0, R)[:, None]
        at, cells = row.to(tl.int64) * width + channel[None, :], (row < rows) & (channel[None, :] < width)
        x = tl.load(X + at, mask=cells, other=0.0).to(tl.float32) + bias[None, :]
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)  # the normal distribution's mass below x
        if BACKWARD:
            density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
            dx = tl.load(Y + at, mask=cells, other=0.0).to(tl.float32) * (below + x * density)
            tl.store(DX + at, dx, mask=cells)
            dbias += dx
        else:
            tl.store(Y + at, x * below, mask=cells)
    if BACKWARD:
        tl.store(SUMS + down * width + channel, tl.sum(dbias, 0), mask=channel < width)


def _launch(x: Tensor, bias: Tensor, y: Tensor, dx: Tensor | None) -> Tensor:
    rows, backward = x.numel() // len(bias), dx is not None
    down, across = triton.cdiv(rows, ROWS), triton.cdiv(len(bias), COLUMNS)
    run = max(down * across // PROGRAMS, SHORTEST_RUN) if backward else 1
    runs = triton.cdiv(down, run)
    sums = bias.new_empty(runs if backward else 0, len(bias))  # rounded no more than the values that they sum
    launch(
        _gelu, (runs * across,), x.contiguous(), bias.contiguous(), y, dx if backward else y, sums, rows, run,
        **aligned(len(bias)), R=ROWS, C=COLUMNS, BACKWARD=backward,
    )  # fmt: skip
    return sums


@torch.library.custom_op("ablate::biased_gelu", mutates_args=())
def biased_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """GELU(x + bias), for x [..., C] and bias [C] of one type."""
    _launch(x, bias, y := x.new_empty(x.shape), None)
    return y


@torch.library.custom_op("ablate::biased_gelu_backward", mutates_args=())
def _gradients(dy: Tensor, x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    sums = _launch(x, bias, dy.contiguous(), dx := x.new_empty(x.shape))
    return dx, sums.sum(0, dtype=bias.dtype)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    return _gradients(dy, *ctx.saved_tensors)


biased_gelu.register_fake(lambda x, bias: x.new_empty(x.shape))
_gradients.register_fake(lambda dy, x, bias: (x.new_empty(x.shape), bias.new_empty(bias.shape)))
biased_gelu.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
