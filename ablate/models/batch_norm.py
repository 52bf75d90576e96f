"""BatchNorm ties an image's result to its batch, so a batch that is shared out must still be normalised as one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode


def batch_norms(net: nn.Module) -> list[nn.Module]:
    return [module for module in net.modules() if isinstance(module, _BatchNorm)]


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverProcesses.apply(gradient)


class SharedStatistics(TorchFunctionMode):
    """Makes a network's BatchNorm layers take their statistics over all processes of a data-parallel step.

    Unlike SyncBatchNorm it also runs on CPUs, and replaces no layer, so a subclass keeps its own `forward`.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.weight = 1.0  # of this process's images: 0 for a dummy
        for layer in batch_norms(net):
            layer.forward = torch.compiler.disable(partial(self._within, layer.forward))

    def _within(self, forward: Callable[..., Any], *inputs: Any) -> Any:
        with self:
            return forward(*inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"] and torch.is_grad_enabled():
            return self._normalised(*args, **kwargs)
        return func(*args, **kwargs)

    def _normalised(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        full = x.to(torch.promote_types(x.dtype, torch.float32))
        # In double precision, since a variance is then found as a difference of two sums.
        var, mean = (moment.double() for moment in torch.var_mean(full, [0, *range(2, x.ndim)], correction=0))
        moments = torch.stack([torch.ones_like(mean), mean, var + mean**2])
        count, total, squares = _SumOverProcesses.apply(moments * (self.weight * x.numel() / x.shape[1]))
        mean = total / count
        var = (squares / count - mean**2).clamp(min=0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean), momentum)
                running_var.lerp_((var * count / (count - 1)).to(running_var), momentum)
        scale = (var + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        per_channel = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.to(full).view(per_channel), full, scale.to(full).view(per_channel)).to(x.dtype)
