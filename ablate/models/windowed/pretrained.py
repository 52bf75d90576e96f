"""Fitting pretrained weights to the backbone: from other code's names, and to another size, window or head.

The names are those of the official Swin and Swin-MLP, timm, torchvision and transformers.
"""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.errors import InputError
from ablate.models.pretrained.weights import StateDict, for_input_channels, require_match, root_of, with_own_layers
from ablate.study.values import Size

Renames = list[tuple[str, str]]
FROM_TIMM: Renames = [  # and from the official code, which it follows
    (r"^patch_embed\.", "embedding."),
    (r"^(absolute_)?pos_embed$", "embedding.positions"),
    (r"^cls_token$", "embedding.class_token"),
    (r"^blocks\.", "stages.0.blocks."),
    (r"^layers\.", "stages."),
    (r"^(stages\.\d+)\.downsample\.", r"\1.merging."),
    (r"^(stages\.\d+\.blocks\.\d+)\.(attn|spatial_mlp)\.", r"\1.mixer."),
    (r"\.mixer\.relative_position_bias_table$", ".mixer.bias_table"),
    (r"^norm\.", "head.norm."),
]
# The other layouts are put into the official one first.
FROM_TRANSFORMERS: Renames = [  # its files keep the names of version 4; its modules in version 5 have shorter ones
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"^embeddings\.position_embeddings$", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^encoder\.", ""),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.attention\.((self|attention|relative_position_bias)\.)?", ".attn."),
    (r"\.attn\.([qkv])(uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"^layernorm\.", "norm."),
]
FROM_TORCHVISION: Renames = [
    (r"^(features\.0\.0|conv_proj)\.", "patch_embed.proj."),
    (r"^features\.0\.2\.", "patch_embed.norm."),
    (r"^class_token$", "cls_token"),
    (r"^encoder\.pos_embedding$", "pos_embed"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"^encoder\.ln\.", "norm."),
    (r"\.ln_(\d)\.", r".norm\1."),
    (r"\.self_attention\.in_proj_", ".attn.qkv."),
    (r"\.self_attention\.out_proj\.", ".attn.proj."),
    (r"\.mlp\.(0|linear_1)\.", ".mlp.fc1."),
    (r"\.mlp\.(3|linear_2)\.", ".mlp.fc2."),
]
# Each layout is known by its first tensor, and what stands before that name is the user's prefix.
LAYOUTS: dict[str, Renames] = {
    "embedding.proj.weight": [],
    "embedding.proj.convs.0.weight": [],  # ours too, with `stem: conv`
    "patch_embed.proj.weight": [],
    "embeddings.patch_embeddings.projection.weight": FROM_TRANSFORMERS,
    "features.0.0.weight": FROM_TORCHVISION,
    "conv_proj.weight": FROM_TORCHVISION,
}
UNUSED = ("relative_position_index", "attn_mask", "mask_token")  # they follow from the geometry, or serve pretraining
BODY = ("embedding.", "stages.", "head.norm.")


def translate(state: StateDict) -> StateDict:
    """The tensors under the backbone's names. A head of any name or depth is under `head.fc`."""
    found = [(name.removesuffix(key), key) for name in state for key in LAYOUTS if f".{name}".endswith(f".{key}")]
    if not found:
        return state  # for `require_match` to name
    if len(found) > 1:
        names = [prefix.rstrip(".") for prefix, _ in found]
        raise InputError(
            f"the file holds several networks: {', '.join(names)}. Choose one by ending its path with #{names[-1]}"
        )
    prefix, first = found[0]
    inside = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    if not first.startswith("embedding."):
        inside = _from_official(_joined({_renamed(name, LAYOUTS[first]): tensor for name, tensor in inside.items()}))
    # An unknown module with no matrix, such as an extra norm, is no head: it stays, and fails to fit.
    matrices = {root_of(name) for name, tensor in inside.items() if tensor.ndim == 2 and name.endswith(".weight")}
    body = {name: tensor for name, tensor in inside.items() if name.startswith(BODY) or root_of(name) not in matrices}
    rest = {name: tensor for name, tensor in inside.items() if name not in body}
    outside = {name: tensor for name, tensor in state.items() if not name.startswith(prefix)}
    return body | _head(rest | {f"outer.{name}": tensor for name, tensor in outside.items()})


def _renamed(name: str, renames: Renames) -> str:
    # torchvision numbers stages and the mergings between them in one sequence, after the embedding.
    if match := re.match(r"features\.([1-9]\d*)\.(.*)", name):
        stage, merging = divmod(int(match[1]) - 1, 2)
        name = f"layers.{stage}.{'downsample' if merging else 'blocks'}.{match[2]}"
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def _joined(state: StateDict) -> StateDict:
    """With separate query, key and value projections as one."""
    state = dict(state)
    for name in [name for name in state if ".attn.q." in name]:
        parts = [name.replace(".attn.q.", f".attn.{part}.") for part in "qkv"]
        if all(part in state and state[part].shape == state[name].shape for part in parts):
            state[name.replace(".attn.q.", ".attn.qkv.")] = torch.cat([state.pop(part) for part in parts])
    return state


def _from_official(state: StateDict) -> StateDict:
    # timm counts a patch merging with the stage after it; the official code, like ours, with the one before.
    merges_first = not any(name.startswith("layers.0.downsample.") for name in state)
    renamed = {}
    for name, tensor in state.items():
        if name.endswith(UNUSED):
            continue
        if merges_first:
            name = re.sub(r"^layers\.(\d+)(?=\.downsample\.)", lambda match: f"layers.{int(match[1]) - 1}", name)
        if ".spatial_mlp." in name:  # a grouped Conv1d over heads × N channels
            tokens = state[f"{name.rpartition('.')[0]}.weight"].shape[1]
            tensor = tensor.reshape(-1, tokens, tokens) if name.endswith("weight") else tensor.reshape(-1, tokens)
        renamed[_renamed(name, FROM_TIMM)] = tensor
    return renamed


def _head(state: StateDict) -> StateDict:
    """One linear layer is the backbone's own kind of head. Anything deeper fits no model, and fine-tuning drops it."""
    layers = {name.rpartition(".")[0] for name in state if name.endswith(".weight")}
    layers = {layer for layer in layers if state[f"{layer}.weight"].ndim == 2 or f"{layer}.bias" in state}  # no loss's
    kept = {name: tensor for name, tensor in state.items() if name.rpartition(".")[0] in layers or "outer." not in name}
    if len(layers) == 1:
        (layer,) = layers
        return {f"head.fc.{name.removeprefix(f'{layer}.')}": tensor for name, tensor in kept.items()}
    return {f"head.fc.{name.removeprefix('outer.')}": tensor for name, tensor in kept.items()}


def adapt(net: Any, state: StateDict) -> StateDict:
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
