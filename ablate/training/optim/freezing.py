"""`train.freeze`: which of a network's parameters stay as they are."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from ablate.models.batch_norm import batch_norms
from ablate.models.probing.roles import roles_of


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A layer's name stands for all that it holds."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def freeze(net: nn.Module, setting: str | Sequence[str]) -> list[nn.Module]:
    """Returns the BatchNorm layers among the frozen ones, which must stay in eval mode to keep their statistics."""
    if setting == "none":
        return []
    head = roles_of(net).head

    def is_frozen(name: str) -> bool:
        return not matches(name, head) if setting == "backbone" else matches(name, setting)

    for name, parameter in net.named_parameters():
        if is_frozen(name):
            parameter.requires_grad_(False)
    norms = batch_norms(net)
    return [layer for name, layer in net.named_modules() if layer in norms and is_frozen(f"{name}.weight")]
