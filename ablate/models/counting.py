"""Counting a module's work by running it under torch's FLOP counter.

FLOPs are the multiply-accumulates of matrix products and convolutions for one image, as in the Swin papers.
"""

import re
from collections.abc import Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ablate.models.batch_norm import batch_norms
from ablate.models.family import Counts
from ablate.models.kernels import kernels_allowed


def _fused_attention(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(q[:-1]) * k[-2] * (q[-1] + v[-1])


def _vector_product(matrix: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(matrix)


def _added_product(_: torch.Size, left: torch.Size, right: torch.Size, *__: Any, **___: Any) -> int:
    return 2 * prod(left) * (right[-1] if len(right) > 1 else 1)


UNCOUNTED_BY_TORCH = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _fused_attention,
    torch.ops.aten.mv: _vector_product,
    torch.ops.aten.dot: _vector_product,
    **{getattr(torch.ops.aten, name): _added_product for name in ("addmv", "addbmm", "addmm_", "baddbmm_", "addbmm_")},
}
# torch's operations that can do many multiply-accumulates for each value that they read.
HEAVY = re.compile(
    r"fft|linalg_(?!vector_norm|cross)|[cp]dist|euclidean|rnn|lstm|gru|linear(?<!_bilinear)$|conv(?!ert)|attention"
    r"|transformer|mm(_|$)|matmul|sparse|cholesky|solve(?<!resolve)|svd|inverse|dot$"
)
EXPANSION = 8  # an elementwise result so much larger than its inputs is a matrix product written out by hand


class _UncountedOperations(TorchDispatchMode):
    """Notes the heavy operations that the counter has no formula for. Any extension's is taken to be heavy."""

    def __init__(self, known: Any) -> None:
        super().__init__()
        self.known = known
        self._running: list[nn.Module] = []
        self._found: list[tuple[str, list[nn.Module]]] = []  # with the modules that it ran in, the innermost last

    def enter(self, module: nn.Module, *_: Any) -> None:
        self._running.append(module)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def undeclared(self, declaring: Iterable[nn.Module]) -> tuple[str, ...]:
        """A module declares what its own `forward` does. If that is nothing, it speaks for the modules inside it."""
        owners, declarers = {stack[-1] for _, stack in self._found if stack}, set(declaring)
        proxies = declarers - owners
        left = (name for name, stack in self._found if declarers.isdisjoint(stack[-1:]) and proxies.isdisjoint(stack))
        return tuple(dict.fromkeys(left))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if func.overloadpacket in self.known or func.namespace in ("prim", "prims", "profiler"):
            return result
        if func.namespace != "aten" or HEAVY.search(name):
            self._found.append((f"{func.namespace}.{name}", list(self._running)))
        elif name in ("mul", "sub"):
            largest = max(each.numel() for each in args if isinstance(each, Tensor))
            if result.ndim > 2 and result.numel() >= EXPANSION * largest:
                self._found.append((f"aten.{name}, broadcast over all pairs", list(self._running)))
        return result


def count(module: nn.Module, inputs: Tensor) -> tuple[Counts, Tensor]:
    """The cost of one call, and its output. A module may add what the counter misses, from an `extra_flops()`."""
    kept: dict[int, Tensor] = {}  # the activations that autograd saves for the backward pass
    weights = {id(parameter) for parameter in module.parameters()}

    def keep(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        if base.is_floating_point() and id(base) not in weights:
            kept[id(base)] = base
        return tensor

    counter = FlopCounterMode(display=False, custom_mapping=UNCOUNTED_BY_TORCH)
    # With gradients on, nn.MultiheadAttention and nn.TransformerEncoderLayer avoid their uncounted fast paths.
    with (
        kernels_allowed(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        _UncountedOperations(counter.flop_registry) as unknown,
        register_module_forward_pre_hook(unknown.enter),
        register_module_forward_hook(unknown.leave, always_call=True),
        counter,
    ):
        output = module.eval()(inputs.requires_grad_() + 0)
    params = sum(parameter.numel() for parameter in module.parameters())
    declared = {
        part: int(extra()) for part in module.modules() if callable(extra := getattr(part, "extra_flops", None))
    }
    flops = counter.get_total_flops() // 2 + sum(declared.values())
    activations = sum(map(Tensor.numel, kept.values()))
    uncounted = unknown.undeclared(declared)
    frozen = sum(parameter.numel() for parameter in module.parameters() if not parameter.requires_grad)
    return Counts(flops, params, activations, uncounted, bool(batch_norms(module)), frozen), output


def uncounted_warning(names: Iterable[str]) -> str:
    return (
        f"FLOPs leave out {', '.join(names)}, which the counter has no formula for. "
        "Declare that work with `extra_flops`, or compare by latency."
    )
