"""A model as a folder: its weights, and all that it takes to feed it."""

import sys
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import safetensors.torch
from torch import nn

from ablate.errors import InputError, is_users
from ablate.models.export.config import WEIGHTS, Config
from ablate.models.pretrained.weights import require_match
from ablate.registry import REFERENCES
from ablate.usercode.plugins import add_plugins, find_plugin, register_reference
from ablate.usercode.references import find_references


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
    add_plugins([*plugins, *find_references(config.factories, [folder], config.factories)])


def _use_imported_class(reference: str, module_name: str) -> None:
    """A config chooses what is called and with what, so it may name only a user's network, imported already."""
    module = sys.modules.get(module_name)
    with suppress(AttributeError):
        found = attrgetter(reference.rpartition(":")[2])(module)
        is_own = found.__module__ == module_name and is_users(getattr(module, "__file__", None) or "")
        if module and is_own and isinstance(found, type) and issubclass(found, nn.Module):
            return register_reference(reference, module)
    if reference not in REFERENCES:
        raise InputError(
            f"this model is built by {reference}, and no code is run unasked. If you trust the export, pass "
            f"trust_code=True. For a class of your own, it is enough to import {module_name} first."
        )


def load_network(config: Config, folder: Path, trust_code: bool) -> nn.Module:
    if trust_code:
        _load_code(config, folder)
    else:
        for reference, module_name in config.factories.items():
            _use_imported_class(reference, module_name)
    return rebuild(config, folder / WEIGHTS)
