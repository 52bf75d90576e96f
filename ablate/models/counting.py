"""Counting a module's work by running it under torch's FLOP counter.

FLOPs are the multiply-accumulates of matrix products and convolutions for one image, as in the Swin papers.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ablate.models.family import Counts


def _fused_attention(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(q[:-1]) * k[-2] * (q[-1] + v[-1])


def _vector_product(matrix: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(matrix)


UNCOUNTED_BY_TORCH = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _fused_attention,
    torch.ops.aten.mv: _vector_product,
    torch.ops.aten.dot: _vector_product,
}


def count(module: nn.Module, inputs: Tensor) -> tuple[Counts, Tensor]:
    """The cost of one call, and its output."""
    kept: dict[int, Tensor] = {}
    weights = {id(parameter) for parameter in module.parameters()}

    def keep(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        if base.is_floating_point() and id(base) not in weights:
            kept[id(base)] = base
        return tensor

    # With gradients on, nn.MultiheadAttention and nn.TransformerEncoderLayer avoid their uncounted fast paths.
    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        FlopCounterMode(display=False, custom_mapping=UNCOUNTED_BY_TORCH) as counter,
    ):
        output = module.eval()(inputs.requires_grad_() + 0)
    params = sum(parameter.numel() for parameter in module.parameters())
    return Counts(counter.get_total_flops() // 2, params, sum(tensor.numel() for tensor in kept.values())), output
