"""The residual add and LayerNorm as one kernel each way. Their plain form is `Branch.added_to` and torch's norm.

Rows are narrow, so a program takes many. What is to be added is chosen at run time, by masks, to save variants.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ablate.models.windowed.kernels.launching import SHORTEST_RUN, aligned, kernel, launch, tile

PROGRAMS = 396  # on the way back: three to each of an H100's multiprocessors, which is what their registers hold
TILE = 2048  # values


@triton.jit
def _rows(index: int, rows: int, width: int, R: tl.constexpr, C: tl.constexpr) -> Any:
    """A tile's rows, [R, 1], the places of its values, and which of them exist."""
    row, channel = index * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    return row, row.to(tl.int64) * width + channel, (row < rows) & (channel < width)


@triton.jit
def _normalised(x: tl.tensor, cells: tl.tensor, width: int, eps: float) -> Any:
    centred = tl.where(cells, x - tl.sum(x, 1)[:, None] / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / width + eps)[:, None]
    return centred * scale, scale


@kernel
def _forward(
    X: tl.tensor, BRANCH: tl.tensor, BRANCH_BIAS: tl.tensor, BIAS: tl.tensor, TOTAL: tl.tensor, Y: tl.tensor,
    WEIGHT: tl.tensor, KEPT: tl.tensor, gain: float, eps: float, rows: int, tokens: int, vectors: int,
    adds: int, biased: int, drops: int, ALIGNMENT: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    width, channel = vectors * ALIGNMENT, tl.arange(0, C)
    row, at, cells = _rows(tl.program_id(0), rows, width, R, C)
    weight = tl.load(WEIGHT + channel, mask=channel < width, other=0.0)
    bias = tl.load(BIAS + channel, mask=channel < width, other=0.0)
    branch_bias = tl.load(BRANCH_BIAS + channel, mask=(channel < width) & (biased != 0), other=0.0).to(tl.float32)
    branch = tl.load(BRANCH + at, mask=cells & (adds != 0), other=0.0).to(tl.float32) + branch_bias[None, :]
    kept = tl.load(KEPT + row // tokens, mask=(row < rows) & (drops != 0), other=1.0).to(tl.float32)
    x = tl.load(X + at, mask=cells, other=0.0)
    total = (x.to(tl.float32) + kept * gain * branch).to(x.dtype)  # rounded, as the way back will read it
    tl.store(TOTAL + at, total, mask=cells & (adds != 0))
    normalised, _ = _normalised(total.to(tl.float32), cells, width, eps)
    tl.store(Y + at, normalised * weight[None, :] + bias[None, :], mask=cells)


@kernel
def _backward(
    TOTAL: tl.tensor, DTOTAL: tl.tensor, DY: tl.tensor, DX: tl.tensor, DBRANCH: tl.tensor, SUMS: tl.tensor,
    WEIGHT: tl.tensor, KEPT: tl.tensor, gain: float, eps: float, rows: int, tokens: int, vectors: int, run: int,
    adds: int, apart: int, drops: int, ALIGNMENT: tl.constexpr, R: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    width, channel = vectors * ALIGNMENT, tl.arange(0, C)
    weight = tl.load(WEIGHT + channel, mask=channel < width, other=0.0)
    dweight, dbias = tl.zeros((R, C), tl.float32), tl.zeros((R, C), tl.float32)
    dbranch_bias = tl.zeros((R, C), tl.float32)
    first = tl.program_id(0) * run
    for index in range(first, tl.minimum(first + run, tl.cdiv(rows, R))):
        row, at, cells = _rows(index, rows, width, R, C)
        total = tl.load(TOTAL + at, mask=cells, other=0.0).to(tl.float32)
        dy = tl.load(DY + at, mask=cells, other=0.0).to(tl.float32)
        dx = tl.load(DTOTAL + at, mask=cells & (adds != 0), other=0.0).to(tl.float32)
        kept = tl.load(KEPT + row // tokens, mask=(row < rows) & (drops != 0), other=1.0).to(tl.float32)
        x, scale = _normalised(total, cells, width, eps)
        g = dy * weight[None, :]
        dx += (g - tl.sum(g, 1)[:, None] / width - x * (tl.sum(g * x, 1)[:, None] / width)) * scale
        dbranch = tl.where(cells, kept * gain * dx, 0.0)
        tl.store(DX + at, dx, mask=cells)
        tl.store(DBRANCH + at, dbranch, mask=cells & (apart != 0))
        dweight += dy * x
        dbias += dy
        dbranch_bias += dbranch
    sums = SUMS + tl.program_id(0) * 3 * width + channel
    tl.store(sums, tl.sum(dweight, 0), mask=channel < width)
    tl.store(sums + width, tl.sum(dbias, 0), mask=channel < width)
    tl.store(sums + 2 * width, tl.sum(dbranch_bias, 0), mask=channel < width)


def _tiling(x: Tensor, kept: Tensor | None) -> tuple[int, dict[str, int]]:
    """The number of tiles, and the arguments that both ways take."""
    rows, columns = x.numel() // x.shape[-1], tile(x.shape[-1], 32)
    together = max(TILE // columns, 1)
    named = {"rows": rows, "tokens": rows // len(x), "drops": int(kept is not None), "R": together, "C": columns}
    return triton.cdiv(rows, together), named | aligned(x.shape[-1]) | {"num_warps": 4 * together * columns // TILE}


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """What a kernel will not read still needs a type."""
    return like.new_empty(0) if tensor is None else tensor.contiguous()


def _outputs(x: Tensor, branch: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(0 if branch is None else x.shape), x.new_empty(x.shape, dtype=others[-1])


@torch.library.custom_op("ablate::add_and_norm", mutates_args=())
def add_and_norm(
    x: Tensor, branch: Tensor | None, kept: Tensor | None, branch_bias: Tensor | None, weight: Tensor, bias: Tensor,
    gain: float, eps: float, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """x + gain × kept × (branch + branch_bias), which is empty if there is no branch, and its norm in `dtype`.

    `kept` has a value for each image, in the type of `x`. `weight` and `bias` are float32.
    """
    (total, y), (tiles, named) = _outputs(x, branch, dtype), _tiling(x, kept)
    values = _or_empty(branch, y)
    launch(
        _forward, (tiles,), x.contiguous(), values, _or_empty(branch_bias, values), bias.contiguous(), total, y,
        weight.contiguous(), _or_empty(kept, x), gain, eps,
        adds=int(branch is not None), biased=int(branch_bias is not None), **named,
    )  # fmt: skip
    return total, y


def _gradients_like(total: Tensor, kept: Tensor | None, branch_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """The branch's gradient is left empty where it would equal that of `x`."""
    apart = branch_dtype is not None and (kept is not None or branch_dtype != total.dtype)
    return total.new_empty(total.shape), total.new_empty(total.shape if apart else 0, dtype=branch_dtype)


@torch.library.custom_op("ablate::add_and_norm_backward", mutates_args=())
def _gradients(
    dtotal: Tensor, dy: Tensor, total: Tensor, kept: Tensor | None, weight: Tensor,
    gain: float, eps: float, branch_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (dx, dbranch), (tiles, named) = _gradients_like(total, kept, branch_dtype), _tiling(total, kept)
    run = max(triton.cdiv(tiles, PROGRAMS), SHORTEST_RUN)
    sums = weight.new_empty(triton.cdiv(tiles, run), 3, len(weight))
    launch(
        _backward, (len(sums),), total.contiguous(), dtotal.contiguous(), dy.contiguous(), dx,
        dbranch if branch_dtype else dy.new_empty(0), sums, weight.contiguous(), _or_empty(kept, total), gain, eps,
        run=run, adds=int(branch_dtype is not None), apart=int(dbranch.numel() > 0), **named,
    )  # fmt: skip
    return dx, dbranch, sums.sum(0)


@_gradients.register_fake
def _(dtotal: Tensor, dy: Tensor, total: Tensor, kept: Tensor | None, weight: Tensor, *others: Any) -> Any:
    return *_gradients_like(total, kept, others[-1]), weight.new_empty(3, len(weight))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, branch, kept, branch_bias, weight, _, gain, eps, _ = inputs
    ctx.save_for_backward(x if branch is None else output[0], kept, weight)
    ctx.settings, ctx.biased = (gain, eps, None if branch is None else branch.dtype), branch_bias is not None


def _differentiate(ctx: Any, dtotal: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx, dbranch, (dweight, dbias, dbranch_bias) = _gradients(dtotal, dy, *ctx.saved_tensors, *ctx.settings)
    dbranch = dbranch if dbranch.numel() else dx if dtotal.numel() else None
    return dx, dbranch, None, dbranch_bias if ctx.biased else None, dweight, dbias, None, None, None


add_and_norm.register_fake(_outputs)
add_and_norm.register_autograd(_differentiate, setup_context=_save)
