"""The models that a researcher would otherwise train: timm's Swin, and a plain Conv1d form of Swin-MLP."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformer, window_partition, window_reverse
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    name: str
    image_size: int
    patch_size: int
    embed_dim: int
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    window_size: int
    batch_size: int
    mlp_ratio: float = 4
    channels: int = 3
    classes: int = 10

    def section(self, block: str) -> dict[str, Any]:
        keys = ("patch_size", "embed_dim", "depths", "heads", "window_size", "mlp_ratio")
        return {key: getattr(self, key) for key in keys} | {
            "block": block,
            "shift": "mask" if block == "attention" else "pad",
            "init": "published",
        }


def timm_swin(shape: Shape) -> SwinTransformer:
    return SwinTransformer(
        img_size=shape.image_size,
        patch_size=shape.patch_size,
        in_chans=shape.channels,
        num_classes=shape.classes,
        embed_dim=shape.embed_dim,
        depths=shape.depths,
        num_heads=shape.heads,
        window_size=shape.window_size,
        mlp_ratio=shape.mlp_ratio,
        drop_path_rate=0.0,
    )


class ConvMlpBlock(nn.Module):
    """Takes the norms and the MLP of one of timm's blocks, and mixes with a grouped Conv1d over padded windows."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1, self.norm2, self.mlp = block.norm1, block.norm2, block.mlp
        self.heads, self.side, self.shift = block.attn.num_heads, block.window_size[0], block.shift_size[0]
        channels = self.heads * self.side**2
        self.spatial_mlp = nn.Conv1d(channels, channels, 1, groups=self.heads)

    def forward(self, x: Tensor) -> Tensor:
        side, lead = self.side, -self.shift % self.side
        canvas = F.pad(self.norm1(x), (0, 0, lead, self.shift, lead, self.shift)) if self.shift else self.norm1(x)
        by_head = window_partition(canvas, (side, side)).flatten(1, 2).unflatten(2, (self.heads, -1)).transpose(1, 2)
        mixed = self.spatial_mlp(by_head.flatten(1, 2)).unflatten(1, (self.heads, -1)).transpose(1, 2).flatten(2)
        canvas = window_reverse(mixed.unflatten(1, (side, side)), (side, side), *canvas.shape[1:3])
        x = x + canvas[:, lead : lead + x.shape[1], lead : lead + x.shape[2]]
        return x + self.mlp(self.norm2(x))


def conv_swin_mlp(shape: Shape) -> nn.Module:
    net = timm_swin(shape)
    for stage in net.layers:
        stage.blocks = nn.Sequential(*map(ConvMlpBlock, stage.blocks))
    return net
