"""Fitting pretrained weights to a backbone of another size, window or head."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.models.pretrained.weights import State, for_input_channels, require_match, with_own_layers
from ablate.models.windowed.naming import translate
from ablate.study.values import Size


def adapt(net: Any, state: State) -> State:
    """Pretrained weights for fine-tuning: a new head, with positions and input channels adapted."""
    wanted, stages = net.state_dict(), net.architecture.stages
    state = for_input_channels(net, with_own_layers(net, translate(state), ["head.fc"]), ["embedding.proj"])
    for name, tensor in state.items():
        if name not in wanted or tensor.shape == wanted[name].shape:
            continue
        if name == "embedding.positions":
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
