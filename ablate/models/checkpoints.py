"""Reading the tensors of a checkpoint, whatever model they are for."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ablate.errors import InputError
from ablate.study.study import HUB_NAME

State = dict[str, Tensor]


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


def read_checkpoint(source: str | Path) -> State:
    """The tensors of a checkpoint under its own names. Nothing in the file is run."""
    path = weights_file(source)
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}")
    try:
        if path.suffix == ".safetensors":
            return unwrapped(safetensors.torch.load_file(path))
        with torch.serialization.safe_globals([argparse.Namespace, (_Settings, "yacs.config.CfgNode")]):
            return unwrapped(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        cause = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        reason = f"it would run {cause[1]}" if cause else str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is not a checkpoint of plain tensors: {reason}") from error


def unwrapped(checkpoint: Mapping[str, Any]) -> State:
    for wrapper in ("model", "state_dict"):
        if isinstance(checkpoint.get(wrapper), Mapping):
            checkpoint = checkpoint[wrapper]
    state = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in checkpoint.items()}
    if not state or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise ValueError("expected named tensors, at the top or under `model` or `state_dict`")
    return state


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
