"""Reading checkpoints: our own, timm's Swin and ViT, and the official Swin and Swin-MLP."""

import argparse
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.architecture import Size
from ablate.errors import InputError
from ablate.spec.study import HUB_NAME

State = dict[str, Tensor]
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


class _Settings(dict[str, Any]):
    """Stands in for the settings object that official training checkpoints carry."""


def weights_file(source: str | Path) -> Path:
    """The file itself, or the downloaded file of a model on the Hugging Face hub."""
    path = Path(source).expanduser()
    if path.exists() or not (name := HUB_NAME.fullmatch(str(source))):
        return path / "model.safetensors" if path.is_dir() else path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name[1], "model.safetensors"))
    except Exception as error:
        raise InputError(f"cannot download {name[1]} from the Hugging Face hub: {error}") from error


def read_weights(source: str | Path) -> State:
    """The tensors of a checkpoint under our names. Nothing in the file is run."""
    path = weights_file(source)
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}")
    try:
        if path.suffix == ".safetensors":
            return _translate(safetensors.torch.load_file(path))
        with torch.serialization.safe_globals([argparse.Namespace, (_Settings, "yacs.config.CfgNode")]):
            return _translate(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        cause = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        reason = f"it would run {cause[1]}" if cause else str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is not a checkpoint of plain tensors: {reason}") from error


def _translate(checkpoint: Mapping[str, Any]) -> State:
    for wrapper in ("model", "state_dict"):
        if isinstance(checkpoint.get(wrapper), Mapping):
            checkpoint = checkpoint[wrapper]
    state = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in checkpoint.items()}
    if not state or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise ValueError("expected named tensors, at the top or under `model` or `state_dict`")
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


def require_match(net: nn.Module, state: State) -> None:
    wanted = net.state_dict()
    faults = {
        "missing from the checkpoint": [name for name in wanted if name not in state],
        "not in the model": [name for name in state if name not in wanted],
        "of another shape": [
            f"{name} ({list(state[name].shape)} in the checkpoint, {list(tensor.shape)} in the model)"
            for name, tensor in wanted.items()
            if name in state and state[name].shape != tensor.shape
        ],
    }
    lines = [
        f"{fault}: {', '.join(names[:8])}" + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        for fault, names in faults.items()
        if names
    ]
    if lines:
        raise InputError("the weights do not fit the model. Tensors " + "; ".join(lines))


def load_weights(net: nn.Module, source: str | Path | Mapping[str, Tensor]) -> nn.Module:
    """Load a checkpoint file, a hub model or a state dict into `net`. Every tensor must fit, or nothing changes."""
    state = _translate(source) if isinstance(source, Mapping) else read_weights(source)
    require_match(net, state)
    net.load_state_dict(state)
    return net


def start_from(net: Any, state: State) -> None:
    """Load pretrained weights for fine-tuning: a new head, with positions and input channels adapted."""
    net.load_state_dict(adapt(net, state))


def adapt(net: Any, state: State) -> State:
    wanted, stages = net.state_dict(), net.architecture.stages
    state = state | {name: tensor for name, tensor in wanted.items() if name.startswith("head.fc.")}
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
