"""Token mixers with nothing to learn, to show what a learned one adds."""

import torch
from torch import Tensor, nn

from ablate.models.windowed.block import Block
from ablate.models.windowed.mixers.groups import Groups
from ablate.models.windowed.specs import BlockSpec
from ablate.models.windowed.windows import lay_out


class Pooling(nn.Module):
    """The mean of the tokens that a token is allowed to see, minus the token."""

    size: Tensor

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        layout = lay_out(spec)
        window = torch.arange(len(layout.slots), device="cpu")[:, None].expand_as(layout.slots)
        by_token = layout.slots.flatten().argsort()[: spec.map_size[0] * spec.map_size[1]]
        pairs = torch.stack([window, layout.regions], -1).flatten(0, 1)[by_token]
        _, group, size = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        self.groups = Groups(group)
        self.register_buffer("size", size[:, None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.groups.spread(self.groups.sum(x.flatten(1, 2)) / self.size).view_as(x) - x


def pooling(spec: BlockSpec) -> Block:
    return Block(spec, Pooling(spec))


def identity(spec: BlockSpec) -> Block:
    return Block(spec, nn.Identity())
