"""Sums over groups in a fixed order. On a GPU, torch's own use atomics, and their rounding differs from run to run."""

from typing import Any

import torch
from torch import Tensor, nn

from ablate.models.windowed.kernels.choice import kernels_wanted


class _SumOrSpread(torch.autograd.Function):
    """Summing and spreading are each other's gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, group: Tensor, members: Tensor, present: Tensor, sums: bool) -> Tensor:
        if not sums:
            return values.index_select(1, group)
        gathered = values.index_select(1, members.flatten()).unflatten(1, members.shape)
        return (gathered * present.view(*present.shape, *[1] * (values.ndim - 2))).sum(2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:4])
        ctx.sums = inputs[4]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        group, members, present = ctx.saved_tensors
        return _SumOrSpread.forward(gradient, group, members, present, not ctx.sums), None, None, None, None


class Groups(nn.Module):
    """Moves values along axis 1 between items and their groups. `group` gives each item's."""

    group: Tensor
    members: Tensor  # [groups, the largest one's size]
    present: Tensor  # false after a group's last member

    def __init__(self, group: Tensor) -> None:
        super().__init__()
        sizes = group.bincount()[:, None]
        rank = torch.arange(int(sizes.max()), device=group.device)
        places = (sizes.cumsum(0) - sizes + rank).clamp(max=len(group) - 1)
        self.register_buffer("group", group, persistent=False)
        self.register_buffer("members", group.argsort(stable=True)[places], persistent=False)
        self.register_buffer("present", rank < sizes, persistent=False)

    def __len__(self) -> int:
        return len(self.members)

    def sum(self, values: Tensor) -> Tensor:
        """[B, items, C] to [B, groups, C]."""
        if values.is_cuda or kernels_wanted(values):
            return _SumOrSpread.apply(values, self.group, self.members, self.present, True)
        sums = values.new_zeros(values.shape[0], len(self), values.shape[-1])
        return sums.scatter_add(1, self.group[None, :, None].expand_as(values), values)

    def spread(self, values: Tensor) -> Tensor:
        """Gives each item its group's value."""
        if values.is_cuda or kernels_wanted(values):
            return _SumOrSpread.apply(values, self.group, self.members, self.present, False)
        return values.index_select(1, self.group)
