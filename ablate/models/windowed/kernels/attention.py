"""Window attention as one kernel each way. Its plain form is `Attention.plain`."""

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
def _attention(
    QKV: tl.tensor, BIAS: tl.tensor, OUT: tl.tensor, DQKV: tl.tensor, TABLE: tl.tensor, SUMS: tl.tensor,
    batch: int, run: int, tokens: int, heads: int, n: int, vectors: int, biased: int, scale: float,
    ALIGNMENT: tl.constexpr, N: tl.constexpr, D: tl.constexpr, IN_PARTS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """OUT is written on the way forward, and holds the output's gradient on the way back."""
    size = vectors * ALIGNMENT
    width, parts = heads * size, tl.cdiv(size, D) if IN_PARTS else 1
    head, token, allowed = own_window(TABLE, tokens, heads, n, N)
    pairs, exist = own_matrix(head, n, N)
    bias = tl.load(BIAS + pairs, mask=exist & (biased != 0), other=0.0)
    # The tile's spare rows see themselves, or their softmax would be 0 / 0.
    bias = tl.where(allowed | (tl.arange(0, N)[:, None] == tl.arange(0, N)[None, :]), bias, float("-inf"))
    dbias = tl.zeros((N, N), tl.float32)
    first, end = own_images(batch, run)
    for image in range(first, end):
        start = tl.cast(image, tl.int64) * tokens * width
        scores, dp = tl.zeros((N, N), tl.float32), tl.zeros((N, N), tl.float32)
        for part in range(parts):
            channel, cells = head_part(part, token, tokens, head, size, D)
            in_qkv, in_out = token * (3 * width) + channel, token * width + channel
            q = tl.load(QKV + 3 * start + in_qkv, mask=cells, other=0.0)
            k = tl.load(QKV + 3 * start + width + in_qkv, mask=cells, other=0.0)
            scores += dot(q, tl.trans(k))
            if BACKWARD:
                v = tl.load(QKV + 3 * start + 2 * width + in_qkv, mask=cells, other=0.0)
                dp += dot(tl.load(OUT + start + in_out, mask=cells, other=0.0), tl.trans(v))
        scores = scores * scale + bias
        p = tl.exp(scores - tl.max(scores, 1)[:, None])
        p = p / tl.sum(p, 1)[:, None]
        if BACKWARD:
            dscores = p * (dp - tl.sum(p * dp, 1)[:, None])
            dbias += dscores
            scaled = (dscores * scale).to(QKV.dtype.element_ty)
        for part in range(parts):  # with one part, the compiler reuses the loads above
            channel, cells = head_part(part, token, tokens, head, size, D)
            in_qkv, in_out = token * (3 * width) + channel, token * width + channel
            if BACKWARD:
                q = tl.load(QKV + 3 * start + in_qkv, mask=cells, other=0.0)
                k = tl.load(QKV + 3 * start + width + in_qkv, mask=cells, other=0.0)
                dout = tl.load(OUT + start + in_out, mask=cells, other=0.0)
                tl.store(DQKV + 3 * start + in_qkv, dot(scaled, k), mask=cells)
                tl.store(DQKV + 3 * start + width + in_qkv, dot(tl.trans(scaled), q), mask=cells)
                tl.store(DQKV + 3 * start + 2 * width + in_qkv, dot(tl.trans(p.to(q.dtype)), dout), mask=cells)
            else:
                v = tl.load(QKV + 3 * start + 2 * width + in_qkv, mask=cells, other=0.0)
                tl.store(OUT + start + in_out, dot(p.to(v.dtype), v), mask=cells)
    if BACKWARD:
        pairs, exist = own_matrix(head, n * biased, N)  # anew, or they would fill registers through the loop
        tl.store(own_sums(SUMS, heads, heads * n * n) + pairs, dbias, mask=exist)


def _launch(qkv: Tensor, bias: Tensor | None, table: Tensor, heads: int, out: Tensor, dqkv: Tensor | None) -> Tensor:
    size, values = out.shape[2] // heads, qkv.new_empty(0, dtype=torch.float32) if bias is None else bias.contiguous()
    return launch_over_windows(
        _attention, qkv.contiguous(), values, out, out if dqkv is None else dqkv, table=table, heads=heads, size=size,
        summed=None if dqkv is None else values.numel(), biased=int(bias is not None), scale=size**-0.5,
    )  # fmt: skip


def _output(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)


@torch.library.custom_op("ablate::window_attention", mutates_args=())
def window_attention(qkv: Tensor, bias: Tensor | None, table: Tensor, heads: int) -> Tensor:
    """qkv [B, tokens, 3C] and bias [heads, n, n] in float32, to [B, tokens, C]."""
    _launch(qkv, bias, table, heads, out := _output(qkv), None)
    return out


@torch.library.custom_op("ablate::window_attention_backward", mutates_args=())
def _gradients(dout: Tensor, qkv: Tensor, bias: Tensor | None, table: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    sums = _launch(qkv, bias, table, heads, dout.contiguous(), dqkv := qkv.new_empty(qkv.shape))
    return dqkv, sums.sum(0)


@_gradients.register_fake
def _(dout: Tensor, qkv: Tensor, bias: Tensor | None, table: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), qkv.new_empty(0 if bias is None else bias.numel(), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.heads = inputs[3]


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    qkv, bias, table = ctx.saved_tensors
    dqkv, dbias = _gradients(dout, qkv, bias, table, ctx.heads)
    return dqkv, None if bias is None else dbias.view(bias.shape), None, None


window_attention.register_fake(_output)
window_attention.register_autograd(_backward, setup_context=_save)
