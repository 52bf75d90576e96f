"""Models from Python: `build_model`, `measure` and `load_weights`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ablate.models.checkpoints import read_checkpoint, require_match, unwrapped
from ablate.models.families import architecture_of
from ablate.models.family import Counts
from ablate.models.windowed.weights import translate


def build_model(
    model: Mapping[str, Any], image_size: int | tuple[int, int] = 224, channels: int = 3, classes: int = 1000
) -> nn.Module:
    """The network that a study file's `model` section describes.

    >>> net = build_model({"preset": "swin_mlp_tiny_c24"}, image_size=256, channels=3, classes=1000)
    """
    architecture = architecture_of(model, image_size, channels, classes)
    return architecture.build(read_checkpoint(model["weights"]) if model.get("weights") else None)


def measure(
    model: Mapping[str, Any], image_size: int | tuple[int, int] = 224, channels: int = 3, classes: int = 1000
) -> Counts:
    """The `.flops` (multiply-accumulates for one image) and `.params` of a study file's `model` section.

    >>> measure({"preset": "swin_tiny"}, image_size=224, channels=3, classes=1000).flops
    4490566656
    """
    return architecture_of(model, image_size, channels, classes).count()


def load_weights(net: nn.Module, source: str | Path | Mapping[str, Tensor]) -> nn.Module:
    """Load a checkpoint file, a hub model or a state dict into `net`. Every tensor must fit, or nothing changes."""
    state = translate(unwrapped(source) if isinstance(source, Mapping) else read_checkpoint(source))
    require_match(net, state)
    net.load_state_dict(state)
    return net
