"""The windowed block that every token mixer sits in."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.models.windowed.specs import BackboneSpec, BlockSpec
from ablate.models.windowed.windows import Windows, lay_out, with_padding, without_padding
from ablate.registry import BLOCKS


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """A linear layer with the initial weights of Swin and ViT."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = linear(width, hidden), linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    """x + mixer(norm(x)), then x + mlp(norm(x)), over [B, H, W, C]."""

    def __init__(self, spec: BlockSpec, mixer: nn.Module) -> None:
        super().__init__()
        self.drop_path = spec.drop_path
        self.norm1 = nn.LayerNorm(spec.width, spec.norm_eps)
        self.mixer = mixer
        self.norm2 = nn.LayerNorm(spec.width, spec.norm_eps)
        self.mlp = Mlp(spec.width, spec.mlp_width)

    def _add(self, x: Tensor, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return x + branch
        keep = 1 - self.drop_path
        return torch.addcmul(x, branch, x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(keep), value=1 / keep)

    def forward(self, x: Tensor) -> Tensor:
        x = self._add(x, self.mixer(self.norm1(x)))
        return self._add(x, self.mlp(self.norm2(x)))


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
