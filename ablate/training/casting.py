"""Mixed precision in fewer operations, since a small model on a GPU waits for their launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call


def _cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    cast = tuple(torch.empty_like(tensor, dtype=dtype) for tensor in tensors)
    torch._foreach_copy_(cast, tuple(tensors))
    return cast


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *parameters: Tensor) -> tuple[Tensor, ...]:
        return _cast_all(parameters, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_cast_all(gradients, torch.float32)


class CastTogether:
    """Calls a network under autocast, with all its linear layers' parameters cast in one operation.

    Autocast would cast each by itself, and each gradient back. The results are the same.
    """

    def __init__(self, net: nn.Module) -> None:
        self._net = net
        layers = ((name, layer) for name, layer in net.named_modules() if isinstance(layer, nn.Linear))
        self._parameters = dict(pair for name, layer in layers for pair in layer.named_parameters(name))

    def __call__(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        cast = dict(zip(self._parameters, _Cast.apply(dtype, *self._parameters.values()), strict=True))
        return functional_call(self._net, cast, (images,), tie_weights=False)
