"""The one hierarchical backbone behind Swin, Swin-MLP and ViT."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.models.windowed.block import Blocks, block_specs, build_block
from ablate.models.windowed.layers import build_norm, linear
from ablate.models.windowed.specs import BackboneSpec
from ablate.registry import DOWNSAMPLES, STEMS


class PatchEmbedding(nn.Module):
    """[B, channels, H, W] to the first stage's input, with positions and the class token where there are any."""

    def __init__(self, architecture: BackboneSpec) -> None:
        super().__init__()
        spec = architecture.stages[0].spec
        self.padded_size = tuple(side * architecture.patch_size for side in spec.map_size)
        self.proj = STEMS[architecture.stem](spec, architecture.channels, architecture.patch_size)
        self.norm = build_norm(spec) if architecture.embed_norm else nn.Identity()
        self.class_token = nn.Parameter(torch.randn(1, 1, spec.width) * 1e-6) if spec.class_token else None
        tokens = spec.map_size[0] * spec.map_size[1] + spec.class_token
        absolute = architecture.absolute_position
        self.positions = nn.Parameter(torch.randn(1, tokens, spec.width) * 0.02) if absolute else None
        self.output_shape = spec.input_shape

    def forward(self, images: Tensor) -> Tensor:
        height, width = self.padded_size
        if images.shape[2:] != self.padded_size:
            images = F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]))
        x = self.norm(self.proj(images).flatten(1, -2))
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], dim=1)
        if self.positions is not None:
            x = x + self.positions
        return x.view(-1, *self.output_shape)


class Head(nn.Module):
    def __init__(self, architecture: BackboneSpec) -> None:
        super().__init__()
        spec = architecture.stages[-1].spec
        self.class_token = spec.class_token
        self.norm = build_norm(spec)
        self.fc = linear(spec.width, architecture.classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.norm(x[:, 0, 0]) if self.class_token else self.norm(x).mean((1, 2)))


class Backbone(nn.Module):
    """Images [B, channels, H, W] to logits [B, classes]."""

    def __init__(self, architecture: BackboneSpec) -> None:
        super().__init__()
        self.architecture = architecture
        self.embedding = PatchEmbedding(architecture)
        self.stages = nn.Sequential()
        for index, specs in enumerate(block_specs(architecture)):
            stage: OrderedDict[str, nn.Module] = OrderedDict(blocks=Blocks(*map(build_block, specs)))
            if index + 1 < len(architecture.stages):
                next_width = architecture.stages[index + 1].spec.width
                stage["merging"] = DOWNSAMPLES[architecture.downsample](specs[0], next_width)
            self.stages.append(nn.Sequential(stage))
        self.head = Head(architecture)

    def no_weight_decay(self) -> set[str]:
        """For timm's optimisers, which already spare vectors and biases."""
        spared = ("embedding.positions", "embedding.class_token", "mixer.bias_table")
        return {name for name, _ in self.named_parameters() if name.endswith(spared)}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """For timm's layer decay: the embedding, each block, and the head. Its 99999 joins a merging to its block."""
        blocks = [(r"stages\.(\d+)\.blocks\.(\d+)", None), (r"stages\.(\d+)\.merging", (99999,))]
        return {"stem": "embedding", "blocks": blocks}

    def lr_factors(self) -> dict[str, float]:
        """For `ScaledMuon`. A position bias is a logit, so it has several times as far to go as other parameters."""
        return {name: 5.0 for name, _ in self.named_parameters() if name.endswith("mixer.bias_table")}

    def forward(self, images: Tensor) -> Tensor:
        expected = (self.architecture.channels, *self.architecture.image_size)
        if images.shape[1:] != expected:
            raise ValueError(f"expected images of the shape [B, {str(expected)[1:-1]}], not {list(images.shape)}")
        return self.head(self.stages(self.embedding(images)))
