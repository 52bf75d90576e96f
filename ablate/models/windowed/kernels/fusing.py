"""Neighbouring layers in one kernel: the residual add with the norm, and GELU with its bias.

A fused layer is not called as a module, so only a built-in one that has no hook is fused.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from ablate.models.windowed.kernels.choice import is_trusted, kernels_wanted, product_dtype

WIDEST_NORM = 8192  # a row must fit in one program's registers


def fusing_wanted(x: Tensor) -> bool:
    """torch.compile does its own fusing."""
    return kernels_wanted(x) and not torch.compiler.is_compiling()


def is_untouched(layer: nn.Module, *kinds: type) -> bool:
    """Whether calling it only runs the `forward` of its class, which must be one of any `kinds` and no subclass."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return (not kinds or type(layer) in kinds) and not (hooked or "forward" in vars(layer) or _has_any_global_hook())


def has_movable_bias(layer: nn.Module) -> bool:
    return is_untouched(layer, nn.Linear) and layer.bias is not None


class Branch(NamedTuple):
    """What a block is about to add to its input."""

    values: Tensor
    kept: Tensor | None = None  # by stochastic depth: 0 or 1 for each image
    bias: Tensor | None = None  # of the layer that gave the values, if it has left that out
    gain: float = 1.0  # of the kept images

    def added_to(self, x: Tensor) -> Tensor:
        values = self.values if self.bias is None else self.values + self.bias
        return x + values if self.kept is None else torch.addcmul(x, values, self.kept, value=self.gain)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        fused = _by_kernel(self, x, None, for_product=False) if fusing_wanted(x) else None
        return fused[1] if fused else super().forward(x)


def add_and_norm(x: Tensor, branch: Branch | None, norm: Any, for_product: bool) -> tuple[Tensor, Tensor]:
    """The sum, and its norm. If only a matrix product will read that, it may come in the product's type."""
    if fusing_wanted(x) and is_untouched(norm, LayerNorm) and (fused := _by_kernel(norm, x, branch, for_product)):
        return fused
    total = x if branch is None else branch.added_to(x)
    return total, norm(total)


def _by_kernel(norm: LayerNorm, x: Tensor, branch: Branch | None, for_product: bool) -> tuple[Tensor, Tensor] | None:
    values, kept, branch_bias, gain = branch or (None, None, None, 1.0)
    if x.ndim < 2 or x.shape[-1:] != norm.normalized_shape or x.shape[-1] > WIDEST_NORM or norm.bias is None:
        return None
    if values is not None and (values.shape != x.shape or torch.promote_types(values.dtype, x.dtype) != x.dtype):
        return None
    as_autocast = torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
    dtype = product_dtype(x) if for_product else as_autocast

    # The check's own gain and epsilon are large enough to show, and keep a row of nearly equal values well-behaved.
    def kernel(*tensors: Tensor | None, gain: float = 1.0 if kept is None else 2.0, eps: float = 0.5) -> tuple:
        from ablate.models.windowed.kernels import layer_norm

        total, y = layer_norm.add_and_norm(*tensors, gain, eps, dtype)
        return tensors[0] if values is None else total, y

    def plain(x: Tensor, values: Tensor | None, kept: Tensor | None, *vectors: Tensor) -> tuple[Tensor, Tensor]:
        branch_bias, weight, bias = vectors
        if values is not None:
            x = Branch(values, None if kept is None else kept.detach(), branch_bias, 2.0).added_to(x)
        return x, F.layer_norm(x, x.shape[-1:], weight, bias, 0.5)

    batched, shared = (x, values, kept), (branch_bias, norm.weight.float(), norm.bias.float())
    trusted = is_trusted("LayerNorm", kernel, plain, batched, shared, dtype)
    return kernel(*batched, *shared, gain=gain, eps=norm.eps) if trusted else None


def linear_and_act(x: Tensor, layer: Any, act: nn.Module) -> Tensor:
    if not (fusing_wanted(x) and has_movable_bias(layer) and is_untouched(act, nn.GELU) and act.approximate == "none"):
        return act(layer(x))
    product = F.linear(x, layer.weight)
    bias = layer.bias.to(product.dtype)
    trusted = x.ndim > 1 and is_trusted("GELU", _gelu_by_kernel, _plain_gelu, [product], [bias])
    return (_gelu_by_kernel if trusted else _plain_gelu)(product, bias)


def _plain_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def _gelu_by_kernel(x: Tensor, bias: Tensor) -> Tensor:
    from ablate.models.windowed.kernels.gelu import biased_gelu

    return biased_gelu(x, bias)
