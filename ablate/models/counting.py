"""Counting a module's work by running it, with the formulas of torch's FLOP counter.

FLOPs are the multiply-accumulates of matrix products and convolutions for one image, as in the Swin papers.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ablate.models.batch_norm import batch_norms
from ablate.models.family import Counts
from ablate.models.kernel_switch import kernels_allowed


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


class _Counter(TorchDispatchMode):
    """Adds up the operations that have a formula, and notes the heavy ones that have none. Any extension's is heavy.

    Under `FlopCounterMode` itself, which tries to decompose every operation, a small network takes twice as long.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0  # two for each multiply-accumulate
        self.draws = False
        self._torch_counter = FlopCounterMode(display=False, custom_mapping=UNCOUNTED_BY_TORCH)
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
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):  # such as `torch.cond`
            with self._torch_counter:
                result = func(*args, **kwargs)
            self.flops += self._torch_counter.get_total_flops()
            return result
        if torch.is_inference_mode_enabled():  # otherwise autograd has already broken `linear` and its like into parts
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        if formula := self._torch_counter.flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        elif name := _name_if_heavy(func, args, result):
            self._found.append((name, list(self._running)))
        return result


def _name_if_heavy(func: Any, args: Any, result: Any) -> str | None:
    name = func.overloadpacket.__name__
    if func.namespace in ("prim", "prims", "profiler"):
        return None
    if func.namespace != "aten" or HEAVY.search(name):
        return f"{func.namespace}.{name}"
    if name in ("mul", "sub"):
        largest = max(each.numel() for each in args if isinstance(each, Tensor))
        if result.ndim > 2 and result.numel() >= EXPANSION * largest:
            return f"aten.{name}, broadcast over all pairs"
    return None


@contextmanager
def _saved_activations(module: nn.Module) -> Iterator[dict[int, Tensor]]:
    """What autograd saves for the backward pass, apart from the weights."""
    saved: dict[int, Tensor] = {}
    weights = set(map(id, module.parameters()))

    def save(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        if base.is_floating_point() and id(base) not in weights:
            saved[id(base)] = base
        return tensor.detach()

    # The graph holds `save` and what it returns. If either led back to the graph, no collector could free that cycle.
    try:
        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            yield saved
    finally:
        saved.clear()


def count(module: nn.Module, inputs: Tensor) -> tuple[Counts, Tensor]:
    """The cost of one call, and its output. A module may add what the counter misses, from an `extra_flops()`."""
    # With gradients on, nn.MultiheadAttention and nn.TransformerEncoderLayer avoid their uncounted fast paths.
    with (
        kernels_allowed(False),
        torch.enable_grad(),
        _saved_activations(module) as saved,
        _Counter() as counter,
        register_module_forward_pre_hook(counter.enter),
        register_module_forward_hook(counter.leave, always_call=True),
    ):
        output = module.eval()(inputs.requires_grad_() + 0)
        activations = sum(map(Tensor.numel, saved.values()))
    parameters = list(module.parameters())
    declared = {
        part: int(extra()) for part in module.modules() if callable(extra := getattr(part, "extra_flops", None))
    }
    counts = Counts(
        flops=counter.flops // 2 + sum(declared.values()),
        params=sum(parameter.numel() for parameter in parameters),
        activations=activations,
        uncounted=counter.undeclared(declared),
        batch_norm=bool(batch_norms(module)),
        frozen=sum(parameter.numel() for parameter in parameters if not parameter.requires_grad),
        may_draw=counter.draws,
    )
    return counts, output


def uncounted_warning(names: Iterable[str]) -> str:
    return (
        f"FLOPs leave out {', '.join(names)}, which the counter has no formula for. "
        "Declare that work with `extra_flops`, or compare by latency."
    )
