"""A model as a folder: its weights, and all that it takes to feed it."""

import sys
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel
from torch import nn

from ablate.errors import InputError, is_users
from ablate.models.families import architecture_of
from ablate.models.family import Architecture
from ablate.models.pretrained.weights import require_match
from ablate.registry import FACTORIES
from ablate.study.defaults import completed
from ablate.usercode.factories import find_factories
from ablate.usercode.plugins import add_plugins, find_plugin, register_factory

FORMAT_VERSION = 2
WEIGHTS, CONFIG, ONNX = "model.safetensors", "config.json", "model.onnx"
OF_THE_PROGRAM = "was defined in a script or notebook, so the export lacks its code: define it, then call load_model."


class Preprocessing(BaseModel):
    """Resize, scale to 0..1, then subtract `mean` and divide by `std`."""

    image_size: tuple[int, int]
    input_size: tuple[int, int] | None = None  # what the network then resizes to, by itself
    channels: int
    resize: str  # in words, what the next three say
    fit: str = "crop"
    eval_crop: float = 1.0
    pixel_range: tuple[float, float] | None = None  # black and white, in an image of more than 8 bits
    mean: list[float]
    std: list[float]
    needs_transform: bool = False  # the user's `Dataset` may have changed each image before all of this


class Versioned(BaseModel):
    format_version: int


class Config(Versioned):
    model: dict[str, Any]
    classes: list[str]
    preprocessing: Preprocessing
    plugins: list[str] = []
    factories: dict[str, str] = {}  # the module, in the export's folder or installed, for `model.factory`
    signature: dict[str, Any] | None = None  # what the network computes, where it uses code that is not ours
    origin: dict[str, Any] = {}

    def architecture(self) -> Architecture:
        steps = self.preprocessing
        return architecture_of(completed("model", self.model), steps.image_size, steps.channels, len(self.classes))


def rebuild(config: Config, weights: Path) -> nn.Module:
    try:
        net = config.architecture().build()
    except InputError as error:
        if not config.plugins:
            raise
        raise InputError(
            f"{error}\nThis model uses {', '.join(config.plugins)}: import that first, or pass trust_code=True."
        ) from error
    try:
        state = safetensors.torch.load_file(weights)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {weights}: {error}") from error
    require_match(net, state)
    net.load_state_dict(state)
    return net.eval()


def _load_code(config: Config, folder: Path) -> None:
    plugins = [find_plugin(name, folder) for name in config.plugins]
    add_plugins([*plugins, *find_factories(config.factories, [folder], config.factories)])


def _use_imported_class(reference: str, module_name: str) -> None:
    """A config chooses what is called and with what, so it may name only a user's network, imported already."""
    module = sys.modules.get(module_name)
    with suppress(AttributeError):
        found = attrgetter(reference.rpartition(":")[2])(module)
        is_own = found.__module__ == module_name and is_users(getattr(module, "__file__", None) or "")
        if module and is_own and isinstance(found, type) and issubclass(found, nn.Module):
            return register_factory(reference, module)
    if reference not in FACTORIES:
        raise InputError(
            f"this model is built by {reference}, and no code is run unasked. If you trust the export, pass "
            f"trust_code=True. For a class of your own, it is enough to import {module_name} first."
        )


def read_config(folder: str | Path) -> Config:
    path = Path(folder).expanduser() / CONFIG
    try:
        text = path.read_bytes()
        version = Versioned.model_validate_json(text).format_version
        config = Config.model_validate_json(text) if version <= FORMAT_VERSION else None
    except (OSError, ValueError) as error:
        raise InputError(f"{path.parent} is not an export: {CONFIG} is missing or damaged") from error
    if config is None:
        raise InputError(
            f"{path} has format version {version}, and this ablate reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return config


def load_network(config: Config, folder: Path, trust_code: bool) -> nn.Module:
    if trust_code:
        _load_code(config, folder)
    else:
        for reference, module_name in config.factories.items():
            _use_imported_class(reference, module_name)
    return rebuild(config, folder / WEIGHTS)
