"""Models from Python: `build_model`, `measure` and `load_weights`."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ablate.errors import InvalidSettings
from ablate.models.checkpoints import require_match, unwrapped, without_prefix
from ablate.models.counting import uncounted_warning
from ablate.models.families import architecture_of
from ablate.models.family import Architecture, Counts
from ablate.models.pretrained import Checkpoint
from ablate.models.windowed.backbone import Backbone
from ablate.models.windowed.naming import translate
from ablate.study.factories import checked_reference, find_factories, registered_reference
from ablate.study.plugins import add_plugins


def _resolved(model: Mapping[str, Any], image_size: int | tuple[int, int], channels: int, classes: int) -> Architecture:
    """The caller has named the factory, so its code is loaded: a path starts from the working directory."""
    if isinstance(model, Mapping) and (factory := model.get("factory")):
        try:
            if callable(factory):
                model = dict(model) | {"factory": registered_reference(factory)}
            else:
                add_plugins(find_factories([checked_reference(str(factory))], [Path.cwd()]))
        except ValueError as error:
            raise InvalidSettings([("model.factory", str(error))]) from error
    return architecture_of(model, image_size, channels, classes)


def build_model(
    model: Mapping[str, Any], image_size: int | tuple[int, int] = 224, channels: int = 3, classes: int = 1000
) -> nn.Module:
    """The network that a study file's `model` section describes.

    >>> net = build_model({"preset": "swin_mlp_tiny_c24"}, image_size=256, channels=3, classes=1000)
    >>> net = build_model({"timm": "resnet18", "pretrained": True}, classes=10)
    >>> net = build_model({"factory": "my_models.py:Net", "args": {"width": 32}}, image_size=32)
    """
    architecture = _resolved(model, image_size, channels, classes)
    if not (source := model.get("weights") or architecture.published_weights()):
        return architecture.build()
    architecture.require_fit(checkpoint := Checkpoint.read(source, model.get("ema", True)))
    return architecture.build(checkpoint.state)


def measure(
    model: Mapping[str, Any], image_size: int | tuple[int, int] = 224, channels: int = 3, classes: int = 1000
) -> Counts:
    """The `.flops` (multiply-accumulates for one image) and `.params` of a study file's `model` section.

    Any heavy operation that the counter does not know is named in `.uncounted`, and in a warning.

    >>> measure({"preset": "swin_tiny"}, image_size=224, channels=3, classes=1000).flops
    4490566656
    """
    counts = _resolved(model, image_size, channels, classes).count()
    if counts.uncounted:
        warnings.warn(uncounted_warning(counts.uncounted), stacklevel=2)
    return counts


def load_weights(net: nn.Module, source: str | Path | Mapping[str, Tensor]) -> nn.Module:
    """Load a checkpoint file, a hub model or a state dict into `net`. Every tensor must fit, or nothing changes."""
    checkpoint = None if isinstance(source, Mapping) else Checkpoint.read(source)
    state = checkpoint.state if checkpoint else unwrapped(source)
    state = translate(state) if isinstance(net, Backbone) else without_prefix(net, state)
    require_match(net, state)
    if checkpoint and isinstance(net, Backbone):
        checkpoint.require_heads(net.architecture.attention_heads)
    net.load_state_dict(state)
    return net
