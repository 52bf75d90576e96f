"""The windowed block that every token mixer sits in."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ablate.models.windowed.kernels.fusing import (
    Branch,
    LayerNorm,
    add_and_norm,
    fusing_wanted,
    has_movable_bias,
    is_untouched,
    linear_and_act,
)
from ablate.models.windowed.layers import build_act, build_norm, layer_scale, linear
from ablate.models.windowed.specs import BackboneSpec, BlockSpec
from ablate.models.windowed.windows import Windows, lay_out, with_padding, without_padding
from ablate.registry import BLOCKS, MLPS


class Mlp(nn.Module):
    starts_with_product = True

    def __init__(self, spec: BlockSpec, branches: int = 1) -> None:
        super().__init__()
        self.fc1, self.fc2 = linear(spec.width, branches * spec.mlp_width), linear(spec.mlp_width, spec.width)
        self.act = build_act(spec, spec.mlp_width)

    def before_projection(self, x: Tensor) -> tuple[Tensor, nn.Module]:
        return linear_and_act(x, self.fc1, self.act), self.fc2

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.before_projection(x)[0])


class GatedMlp(Mlp):
    """With the gate and the values from one product, in the layout of timm's SwiGLUPacked."""

    starts_with_product = True

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__(spec, branches=2)

    def before_projection(self, x: Tensor) -> tuple[Tensor, nn.Module]:
        gate, values = self.fc1(x).chunk(2, dim=-1)
        return self.act(gate) * values, self.fc2


def swiglu(spec: BlockSpec) -> GatedMlp:
    return GatedMlp(replace(spec, act="silu"))


def no_mlp(spec: BlockSpec) -> None:
    return None


class Block(nn.Module):
    """x + mixer(norm(x)), then x + mlp(norm(x)), over [B, H, W, C]."""

    def __init__(self, spec: BlockSpec, mixer: nn.Module) -> None:
        super().__init__()
        self.drop_path, mlp = spec.drop_path, MLPS[spec.mlp](spec)
        self.norm1, self.mixer, self.scale1 = build_norm(spec), mixer, layer_scale(spec)
        if mlp is not None:
            self.norm2, self.scale2 = build_norm(spec), layer_scale(spec)
        self.mlp = mlp

    def _branch(self, x: Tensor, values: Tensor, bias: Tensor | None = None) -> Branch:
        if not (self.training and self.drop_path):
            return Branch(values, bias=bias)
        keep = 1 - self.drop_path
        return Branch(values, x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(keep), bias, 1 / keep)

    def _add(self, x: Tensor, values: Tensor, scale: nn.Module | None = None) -> Tensor:
        return self._branch(x, values if scale is None else scale(values)).added_to(x)

    def _halves(self) -> list[tuple[nn.Module, Any, nn.Module | None]]:
        first = self.norm1, self.mixer, self.scale1
        return [first] if self.mlp is None else [first, (self.norm2, self.mlp, self.scale2)]

    def forward(self, x: Tensor) -> Tensor:
        if fusing_wanted(x):
            return _fused([self], x)
        x = self._add(x, self.mixer(self.norm1(x)), self.scale1)
        return x if self.mlp is None else self._add(x, self.mlp(self.norm2(x)), self.scale2)


class Blocks(nn.Sequential):
    """A stage's blocks. With kernels, each one's last add is left to the next one's norm."""

    def forward(self, x: Tensor) -> Tensor:
        if fusing_wanted(x) and len(self) and all(is_untouched(block, Block) for block in self):
            return _fused(self, x)
        return super().forward(x)


def _fused(blocks: Iterable[Any], x: Tensor) -> Tensor:
    """What the blocks compute, with each add, and the bias before it, in the kernel of the norm that follows.

    A layer's own class may declare `starts_with_product`, to get its input in the product's type, and
    `before_projection`, which returns the input of its last linear layer, and that layer.
    """
    halves = [(block, *half) for block in blocks for half in block._halves()]
    norms_after = [half[1] for half in halves[1:]]
    branch = None
    for (block, norm, layer, scale), following in zip_longest(halves, norms_after):
        declared = vars(type(layer)) if is_untouched(layer) else {}  # a plugin's subclass inherits no promise
        x, y = add_and_norm(x, branch, norm, "starts_with_product" in declared)
        bias = None
        if "before_projection" in declared and scale is None and type(following) is LayerNorm:
            y, projection = layer.before_projection(y)
            if has_movable_bias(projection):
                y = F.linear(y, projection.weight)
                bias = projection.bias.to(y.dtype)
            else:
                y = projection(y)
        else:
            y = layer(y) if scale is None else scale(layer(y))
        branch = block._branch(x, y, bias)
    assert branch
    return branch.added_to(x)


class OverWindows(nn.Module):
    """Runs a plugin's mixer, which sees [B, windows, N, C] and what is allowed, on a map."""

    allowed: Tensor

    def __init__(self, spec: BlockSpec, mixer: nn.Module) -> None:
        super().__init__()
        layout = lay_out(spec)
        self.windows = Windows(layout.slots.view(1, -1))
        self.register_buffer("allowed", layout.allowed, persistent=False)
        self.mix = mixer

    def forward(self, x: Tensor) -> Tensor:
        count, tokens, _ = self.allowed.shape
        padded = with_padding(x, count * tokens)
        windows = self.windows.split(padded).view(-1, count, tokens, x.shape[-1])
        mixed = self.mix(windows, self.allowed)
        if mixed.shape != windows.shape:
            raise ValueError(f"the mixer turned the shape {list(windows.shape)} into {list(mixed.shape)}")
        return without_padding(self.windows.join(mixed, padded), x)


def build_block(spec: BlockSpec) -> nn.Module:
    entry = BLOCKS[spec.block]
    return Block(spec, OverWindows(spec, entry(spec))) if entry.is_mixer else entry(spec)


def block_specs(architecture: BackboneSpec) -> list[list[BlockSpec]]:
    """Each stage's blocks. Every second one shifts, and stochastic depth rises through the network."""
    last = max(sum(stage.depth for stage in architecture.stages) - 1, 1)
    rates = (architecture.drop_path * position / last for position in range(last + 1))
    return [
        [
            replace(stage.spec, shift=stage.spec.shift if index % 2 else "none", drop_path=next(rates))
            for index in range(stage.depth)
        ]
        for stage in architecture.stages
    ]
