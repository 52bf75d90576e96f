"""The spatial MLP as one kernel each way. Its plain form is `SpatialMlp.plain` in `../mixers/spatial_mlp.py`."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ablate.models.windowed.kernels.addressing import (
    dot,
    head_part,
    launch_over_windows,
    own_images,
    own_matrix,
    own_sums,
    own_window,
)
from ablate.models.windowed.kernels.launching import kernel


@kernel
def _spatial_mlp(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, OUT: tl.tensor, DX: tl.tensor, TABLE: tl.tensor, SUMS: tl.tensor,
    batch: int, run: int, tokens: int, heads: int, n: int, vectors: int, n_again: int,
    ALIGNMENT: tl.constexpr, N: tl.constexpr, D: tl.constexpr, IN_PARTS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """OUT is written on the way forward, and holds the output's gradient on the way back.

    `n_again` is `n`, unknown to the compiler, which would otherwise hold [N, N] places in registers through the loop.
    """
    size = vectors * ALIGNMENT
    width, parts = heads * size, tl.cdiv(size, D) if IN_PARTS else 1
    head, token, allowed = own_window(TABLE, tokens, heads, n, N)
    pairs, _ = own_matrix(head, n, N)
    slot = tl.arange(0, N)
    weight = tl.load(WEIGHT + pairs, mask=allowed, other=0.0).to(X.dtype.element_ty)
    bias = tl.load(BIAS + head * n + slot, mask=slot < n, other=0.0)
    dweight, dbias = tl.zeros((N, N), tl.float32), tl.zeros((N, D), tl.float32)
    first, end = own_images(batch, run)
    for part in range(parts):
        channel, cells = head_part(part, token, tokens, head, size, D)
        in_image = token * width + channel
        for image in range(first, end):
            start = tl.cast(image, tl.int64) * tokens * width
            x = tl.load(X + start + in_image, mask=cells, other=0.0)
            if BACKWARD:
                dout = tl.load(OUT + start + in_image, mask=cells, other=0.0)
                tl.store(DX + start + in_image, dot(tl.trans(weight), dout), mask=cells)
                dweight += dot(dout, tl.trans(x))
                dbias += dout.to(tl.float32)
            else:
                tl.store(OUT + start + in_image, dot(weight, x) + bias[:, None], mask=cells)
    if BACKWARD:
        _, _, allowed = own_window(TABLE, tokens, heads, n_again, N)
        pairs, exist = own_matrix(head, n_again, N)
        sums = own_sums(SUMS, heads, heads * n * (n + 1))
        tl.store(sums + pairs, tl.where(allowed, dweight, 0.0), mask=exist)
        tl.store(sums + heads * n * n + head * n + slot, tl.sum(dbias, 1), mask=slot < n)


def _launch(x: Tensor, weight: Tensor, bias: Tensor, table: Tensor, out: Tensor, dx: Tensor | None) -> Tensor:
    return launch_over_windows(
        _spatial_mlp, x.contiguous(), weight.contiguous(), bias.contiguous(), out, out if dx is None else dx,
        table=table, heads=len(weight), size=x.shape[2] // len(weight), n_again=weight.shape[1],
        summed=None if dx is None else weight.numel() + bias.numel(),
    )  # fmt: skip


@torch.library.custom_op("ablate::spatial_mlp", mutates_args=())
def spatial_mlp(x: Tensor, weight: Tensor, bias: Tensor, table: Tensor) -> Tensor:
    """x [B, tokens, C], with weight [heads, n, n] and bias [heads, n] in float32, to the same shape."""
    _launch(x, weight, bias, table, out := x.new_empty(x.shape), None)
    return out


@torch.library.custom_op("ablate::spatial_mlp_backward", mutates_args=())
def _gradients(dout: Tensor, x: Tensor, weight: Tensor, bias: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    sums = _launch(x, weight, bias, table, dout.contiguous(), dx := x.new_empty(x.shape))
    return dx, sums.sum(0)


@_gradients.register_fake
def _(dout: Tensor, x: Tensor, weight: Tensor, bias: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.numel() + bias.numel())


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, table = ctx.saved_tensors
    dx, sums = _gradients(dout, x, weight, bias, table)
    return dx, sums[: weight.numel()].view(weight.shape), sums[weight.numel() :].view(bias.shape), None


spatial_mlp.register_fake(lambda x, *_: x.new_empty(x.shape))
spatial_mlp.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
