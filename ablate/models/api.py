"""Models from Python: `build_model`, `measure` and `load_weights`."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ablate.errors import InvalidSettings
from ablate.models.counting import uncounted_warning
from ablate.models.families import architecture_of
from ablate.models.family import Architecture, Counts
from ablate.models.pretrained.config import PretrainedWeights
from ablate.models.pretrained.weights import require_match, unwrapped, without_prefix
from ablate.models.windowed.backbone import Backbone
from ablate.models.windowed.pretrained import translate
from ablate.usercode.plugins import add_plugins
from ablate.usercode.references import checked_reference, find_references, registered_reference

_ORIGINS: WeakKeyDictionary[nn.Module, tuple[Architecture, dict[str, Any]]] = WeakKeyDictionary()  # for `load_weights`


def _resolved(model: Mapping[str, Any], image_size: int | tuple[int, int], channels: int, classes: int) -> Architecture:
    """The caller has named the factory, so its code is loaded: a path starts from the working directory."""
    if isinstance(model, Mapping) and (factory := model.get("factory")):
        try:
            if callable(factory):
                model = dict(model) | {"factory": registered_reference(factory)}
            else:
                add_plugins(find_references([checked_reference(str(factory))], [Path.cwd()]))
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

    Args:
        model: The section's keys, for the windowed backbone, `timm` or `factory`. A factory may also be the class or
            function itself. `weights` or `pretrained` loads pretrained weights, as in a study.
        image_size: The side of the images in pixels, or their height and width.
        channels: The images' channels.
        classes: The number of logits.

    Returns:
        A module from normalised images [B, channels, H, W] to logits [B, classes].

    Raises:
        InputError: A setting is invalid, or the weights cannot be read or do not fit.
    """
    architecture = _resolved(model, image_size, channels, classes)
    if not (source := model.get("weights") or architecture.published_weights()):
        if isinstance(net := architecture.build(), Backbone):
            _ORIGINS[net] = architecture, dict(model)
        return net
    architecture.require_fit(weights := PretrainedWeights.read(source, model.get("ema", True)))
    architecture.require_stated(model, weights)
    return architecture.build(weights.state)


def measure(
    model: Mapping[str, Any], image_size: int | tuple[int, int] = 224, channels: int = 3, classes: int = 1000
) -> Counts:
    """The cost of the network that a study file's `model` section describes.

    >>> measure({"preset": "swin_tiny"}, image_size=224, channels=3, classes=1000).flops
    4490566656

    Args:
        model: The section's keys, as for `build_model`. No weights are loaded.
        image_size: The side of the images in pixels, or their height and width.
        channels: The images' channels.
        classes: The number of logits.

    Returns:
        The counts: `flops` (multiply-accumulates for one image), `params`, and `uncounted`, which names any heavy
        operations that `flops` leaves out. Those are also named in a warning.

    Raises:
        InputError: A setting is invalid, or the model does not run.
    """
    counts = _resolved(model, image_size, channels, classes).count()
    if counts.uncounted:
        warnings.warn(uncounted_warning(counts.uncounted), stacklevel=2)
    return counts


def load_weights(net: nn.Module, source: str | Path | Mapping[str, Tensor]) -> nn.Module:
    """Load a whole file of weights, head included, into a network. No code in a file is run.

    >>> net = load_weights(build_model({"preset": "swin_tiny"}), "timm/swin_tiny_patch4_window7_224.ms_in1k")

    Args:
        net: Any module. The windowed backbone also takes other libraries' names for Swin, Swin-MLP and ViT tensors.
        source: A file, a folder, a model on the Hugging Face hub (`timm/NAME` or `hf-hub:owner/name`), or a state
            dict. End a path with `#part` to choose one of several networks. EMA weights are used if there are any.

    Returns:
        `net`, changed in place.

    Raises:
        InputError: The file cannot be read, or a tensor is missing, extra or of another shape, or its config
            gives the backbone another number of heads, or it is another library's ViT with no config and `net` has
            the default number. `net` is then unchanged.
    """
    weights = None if isinstance(source, Mapping) else PretrainedWeights.read(source)
    saved = weights.state if weights else unwrapped(source)
    state = translate(saved) if isinstance(net, Backbone) else without_prefix(net, saved)
    require_match(net, state)
    if isinstance(net, Backbone) and net in _ORIGINS and without_prefix(net, saved).keys() != state.keys():
        architecture, section = _ORIGINS[net]  # our defaults say nothing of another library's network
        architecture.require_stated(section, weights or PretrainedWeights("the state dict", saved))
    if weights and isinstance(net, Backbone):
        weights.require_heads(net.architecture.attention_heads)
    net.load_state_dict(state)
    return net
