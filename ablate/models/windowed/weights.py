"""Fitting other code's weights to the backbone: timm's Swin and ViT, and the official Swin and Swin-MLP."""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.models.checkpoints import State, require_match
from ablate.study.values import Size

RENAMES = [
    (r"^patch_embed\.", "embedding."),
    (r"^(absolute_)?pos_embed$", "embedding.positions"),
    (r"^cls_token$", "embedding.class_token"),
    (r"^blocks\.", "stages.0.blocks."),
    (r"^layers\.", "stages."),
    (r"^(stages\.\d+)\.downsample\.", r"\1.merging."),
    (r"^(stages\.\d+\.blocks\.\d+)\.(attn|spatial_mlp)\.", r"\1.mixer."),
    (r"\.mixer\.relative_position_bias_table$", ".mixer.bias_table"),
    (r"^norm\.", "head.norm."),
    (r"^head\.(weight|bias)$", r"head.fc.\1"),
]
DERIVED = ("relative_position_index", "attn_mask")  # buffers that follow from the geometry


def translate(state: State) -> State:
    """The tensors under the backbone's names."""
    if "embedding.proj.weight" in state:
        return state
    # timm counts a patch merging with the stage after it; the official code, like ours, with the one before.
    merges_first = not any(name.startswith("layers.0.downsample.") for name in state)
    renamed = {}
    for name, tensor in state.items():
        if name.endswith(DERIVED):
            continue
        if merges_first:
            name = re.sub(r"^layers\.(\d+)(?=\.downsample\.)", lambda match: f"layers.{int(match[1]) - 1}", name)
        if ".spatial_mlp." in name:  # a grouped Conv1d over heads × N channels
            tokens = state[f"{name.rpartition('.')[0]}.weight"].shape[1]
            tensor = tensor.reshape(-1, tokens, tokens) if name.endswith("weight") else tensor.reshape(-1, tokens)
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def adapt(net: Any, state: State) -> State:
    """Pretrained weights for fine-tuning: a new head, with positions and input channels adapted."""
    wanted, stages = net.state_dict(), net.architecture.stages
    state = translate(state) | {name: tensor for name, tensor in wanted.items() if name.startswith("head.fc.")}
    for name, tensor in state.items():
        if name not in wanted or tensor.shape == wanted[name].shape:
            continue
        if name == "embedding.proj.weight" and {tensor.shape[1], wanted[name].shape[1]} == {1, 3}:
            # Either way, a grey image gives the response that it gave before.
            state[name] = tensor.sum(1, keepdim=True) if tensor.shape[1] == 3 else tensor.repeat(1, 3, 1, 1) / 3
        elif name == "embedding.positions":
            state[name] = _resized(tensor[0], stages[0].spec.map_size, "embedding.class_token" in state)[None]
        elif name.endswith("mixer.bias_table") and not net.architecture.class_token:
            state[name] = _offsets_for(tensor, stages[int(name.split(".")[1])].spec.window)
    require_match(net, state)
    return state


def _resized(rows: Tensor, size: Size, skip_first: bool = False) -> Tensor:
    """A square grid of [tokens, C], interpolated to `size`. Any other is left for `require_match` to name."""
    first, cells = rows[: int(skip_first)], rows[int(skip_first) :]
    if (side := math.isqrt(len(cells))) ** 2 != len(cells):
        return rows
    grid = F.interpolate(cells.t().reshape(1, -1, side, side).float(), size, mode="bicubic", antialias=True)
    return torch.cat([first, grid[0].flatten(1).t()])


def _offsets_for(table: Tensor, window: Size) -> Tensor:
    """A smaller window keeps the biases of the offsets that it still has."""
    side, (rows, columns) = math.isqrt(len(table)), (2 * window[0] - 1, 2 * window[1] - 1)
    if side**2 != len(table) or max(rows, columns) > side:
        return _resized(table, (rows, columns))
    top, left = (side - rows) // 2, (side - columns) // 2
    return table.reshape(side, side, -1)[top : top + rows, left : left + columns].flatten(0, 1)
