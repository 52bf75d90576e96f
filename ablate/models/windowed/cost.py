"""What a model costs, by running each distinct part once under torch's FLOP counter.

FLOPs are the multiply-accumulates of matrix products and convolutions for one image, as in the Swin papers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ablate.errors import InputError
from ablate.models.windowed.backbone import Head, PatchEmbedding, PatchMerging
from ablate.models.windowed.block import build_block
from ablate.models.windowed.resolve import architecture_of
from ablate.models.windowed.specs import Architecture, BlockSpec, Options, Stage
from ablate.models.windowed.windows import lay_out
from ablate.registry import BLOCKS, SHIFTS

# Past this, a part is counted from shapes alone. That is slower for a small one, and a plugin may need real values.
LARGE = 50_000_000


@dataclass(frozen=True)
class Cost:
    flops: int
    params: int
    activations: int = field(default=0, repr=False, compare=False)  # values per image kept for the backward pass

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.params + other.params, self.activations + other.activations)

    def __mul__(self, times: int) -> "Cost":
        return Cost(self.flops * times, self.params * times, self.activations * times)


def _fused_attention(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(q[:-1]) * k[-2] * (q[-1] + v[-1])


def _vector_product(matrix: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(matrix)


UNCOUNTED_BY_TORCH = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _fused_attention,
    torch.ops.aten.mv: _vector_product,
    torch.ops.aten.dot: _vector_product,
}


def count(module: nn.Module, inputs: Tensor) -> tuple[Cost, Tensor]:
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
    return Cost(counter.get_total_flops() // 2, params, sum(tensor.numel() for tensor in kept.values())), output


def _run(build: Callable[[], nn.Module], shape: tuple[int, ...], large: bool) -> tuple[Cost, Tensor]:
    device = "meta" if large else "cpu"
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        with torch.device(device):
            module = build()
        return count(module.to(device), torch.randn(1, *shape, device=device))


def _large(spec: BlockSpec) -> bool:
    return prod(spec.input_shape) * (spec.width + spec.mlp_width + spec.window_tokens) > LARGE or spec.width > 1024


@lru_cache(maxsize=65_536)
def _without_mixer(spec: BlockSpec) -> Cost:
    return _run(lambda: build_block(spec), spec.input_shape, _large(spec))[0]


@lru_cache(maxsize=65_536)
def _mixer(spec: BlockSpec) -> Cost:
    return _run(lambda: build_block(spec).get_submodule("mixer"), spec.input_shape, _large(spec))[0]


@lru_cache(maxsize=65_536)
def _windows(geometry: BlockSpec) -> int:
    return len(lay_out(geometry).slots)


def _in_parts(spec: BlockSpec) -> Cost:
    """A built-in block is its MLP plus one window's mixer many times. Far fewer of those are distinct than blocks."""
    outline = _outline(spec)
    windows = _windows(replace(outline, width=1, window=spec.window, shift=spec.shift))
    mixer = _mixer(replace(spec, map_size=spec.window, shift="none", mlp_width=1))
    return _without_mixer(replace(outline, mlp_width=spec.mlp_width)) + replace(mixer * windows, params=mixer.params)


@lru_cache(maxsize=65_536)
def _block(spec: BlockSpec, *factories: Any) -> Cost:
    """`factories` is only part of the cache's key: a name can be registered anew."""
    entry = BLOCKS[spec.block]
    if entry.built_in and SHIFTS[spec.shift].built_in:
        return _in_parts(spec)
    try:
        cost, output = _run(lambda: build_block(spec), spec.input_shape, large=False)
        if output.shape[1:] != spec.input_shape:
            raise ValueError(f"it turned the shape {[1, *spec.input_shape]} into {list(output.shape)}")
        if not entry.extra_flops:
            return cost
        return cost + Cost(int(entry.extra_flops(spec)) * (len(lay_out(spec).slots) if entry.is_mixer else 1), 0)
    except Exception as error:
        raise InputError(f"the block {spec.block!r} does not run: {type(error).__name__}: {error}") from error


def block_cost(spec: BlockSpec) -> Cost:
    return _block(spec, BLOCKS[spec.block].factory, SHIFTS[spec.shift].factory)


@lru_cache(maxsize=4096)
def _merging(spec: BlockSpec) -> Cost:
    return _run(lambda: PatchMerging(spec), spec.input_shape, _large(spec))[0]


@lru_cache(maxsize=4096)
def _ends(architecture: Architecture) -> Cost:
    first, last = architecture.stages[0].spec, architecture.stages[-1].spec
    image = (architecture.channels, *architecture.image_size)
    embedding, _ = _run(lambda: PatchEmbedding(architecture), image, _large(first))
    return embedding + _run(lambda: Head(architecture), last.input_shape, _large(last))[0]


@lru_cache(maxsize=65_536)
def _outline(spec: BlockSpec) -> BlockSpec:
    """What the parts between the blocks depend on, so that many models share one count of them."""
    window = spec.window if spec.class_token else (1, 1)
    plain = replace(spec, block="identity", heads=1, window=window, shift="none", mlp_width=1)
    return replace(plain, relative_position=False, options=Options())


def cost_of(architecture: Architecture) -> Cost:
    stages = architecture.stages
    outlines = [_outline(stage.spec) for stage in stages]
    total = _ends(replace(architecture, stages=(Stage(outlines[0], 1), Stage(outlines[-1], 1)), drop_path=0.0))
    for stage in stages:
        total += block_cost(replace(stage.spec, shift="none")) * ((stage.depth + 1) // 2)
        total += block_cost(stage.spec) * (stage.depth // 2)
    return sum(map(_merging, outlines[:-1]), total)


def measure(
    model: Mapping[str, Any], image_size: int | tuple[int, int] = 224, channels: int = 3, classes: int = 1000
) -> Cost:
    """The `.flops` (multiply-accumulates for one image) and `.params` of a study file's `model` section.

    >>> measure({"preset": "swin_tiny"}, image_size=224, channels=3, classes=1000).flops
    4490566656
    """
    return cost_of(architecture_of(model, image_size, channels, classes))
