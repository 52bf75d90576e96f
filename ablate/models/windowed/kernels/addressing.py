"""What the mixers' kernels share: each program serves one head of one window, over a run of images.

It finds its tokens through `Layout.table`, so nothing is gathered, and padding is neither read nor written. A gradient
that sums over images is left as one partial sum for each program: with no atomics, results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ablate.models.windowed.kernels.choice import INTERPRETED
from ablate.models.windowed.kernels.launching import SHORTEST_RUN, aligned, launch, tile

PROGRAMS = 2048  # aimed at
WIDENS_OPERANDS = tl.constexpr(INTERPRETED)  # the interpreter would multiply bfloat16 values as integers


def launch_over_windows(
    kernel: Any, x: Tensor, *others: Tensor, table: Tensor, heads: int, size: int, summed: int | None, **named: Any
) -> Tensor:
    """`x` is [B, tokens, ...], and `size` a head's. On the way back, programs leave `summed` values for each window."""
    (batch, tokens, _), (windows, _, n) = x.shape, table.shape
    run = max(batch * windows * heads // PROGRAMS, SHORTEST_RUN)
    runs = triton.cdiv(batch, run)
    sums = x.new_empty(runs * windows, summed or 0, dtype=torch.float32)
    # Without tensor cores a product takes far more registers, so it gets a smaller tile and more threads.
    widest, pairs_per_warp, most_warps, stages = (64, 512, 4, 2) if _on_tensor_cores(x) else (32, 256, 8, 1)
    rows, columns = tile(n, 16), min(tile(size, 16), widest)  # a larger head is taken in parts
    warps = min(max(rows * max(rows, columns) // pairs_per_warp, 1), most_warps)
    launch(
        kernel, (windows * heads, runs), x, *others, table, sums, batch, run, tokens, heads, n,
        **aligned(size), **named, N=rows, D=columns, IN_PARTS=size > columns, BACKWARD=summed is not None,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return sums


def _on_tensor_cores(x: Tensor) -> bool:
    """Triton uses none before Ampere."""
    if x.dtype == torch.float32:
        return False
    return INTERPRETED or triton.runtime.driver.active.get_current_target().arch >= 80


@triton.jit
def own_window(TABLE: tl.tensor, tokens: int, heads: int, n: int, N: tl.constexpr) -> Any:
    """The head; the token in each slot, [N, 1]; and which pairs of slots may mix, [N, N]."""
    slot = tl.arange(0, N)
    entries = TABLE + tl.program_id(0) // heads * 2 * n + slot
    token, region = tl.load(entries, mask=slot < n, other=tokens), tl.load(entries + n, mask=slot < n, other=0)
    allowed = (region[:, None] == region[None, :]) & (slot[:, None] < n) & (slot[None, :] < n)
    return tl.program_id(0) % heads, token[:, None], allowed


@triton.jit
def own_matrix(head: int, n: int, N: tl.constexpr) -> Any:
    """The places of this head's pairs in a tensor [heads, n, n], and which of the tile's [N, N] exist."""
    row, column = tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    return (head * n + row) * n + column, (row < n) & (column < n)


@triton.jit
def own_images(batch: int, run: int) -> Any:
    first = tl.program_id(1) * run
    return first, tl.minimum(first + run, batch)


@triton.jit
def own_sums(SUMS: tl.tensor, heads: int, summed: int) -> Any:
    return SUMS + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) // heads * summed


@triton.jit
def head_part(part: int, token: tl.tensor, tokens: int, head: int, size: int, D: tl.constexpr) -> Any:
    """The channels of a part of the head, [1, D], and which of the tile's [N, D] values exist."""
    channel = part * D + tl.arange(0, D)[None, :]
    return head * size + channel, (token < tokens) & (channel < size)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> Any:
    """Never in TF32."""
    if WIDENS_OPERANDS:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, input_precision="ieee" if left.dtype == tl.float32 else None)
