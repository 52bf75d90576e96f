"""Norms, activations and the other small layers. All work on the last axis.

timm is imported only for a layer that needs it, as it takes seconds to load.
"""

import inspect
from dataclasses import replace

from torch import Tensor, nn

from ablate.models.windowed.kernels.fusing import LayerNorm
from ablate.models.windowed.specs import BlockSpec
from ablate.registry import ACTS, NORMS


def build_norm(spec: BlockSpec, width: int | None = None) -> nn.Module:
    """The study's `norm`, for use inside a plugin's part, so that `model.norm` reaches it too.

    Args:
        spec: What the part's factory was given.
        width: The channels of the last axis, which is normalised. By default `spec.width`.
    """
    return NORMS[spec.norm](replace(spec, width=width) if width else spec)


def build_act(spec: BlockSpec, width: int | None = None) -> nn.Module:
    """The study's `act`, for use inside a plugin's part, so that `model.act` reaches it too.

    Args:
        spec: What the part's factory was given.
        width: The channels of the last axis, for an activation with weights per channel. By default `spec.width`.
    """
    entry = ACTS[spec.act]
    if callable(entry.factory):
        parameters = inspect.signature(entry.factory).parameters.values()
        if not any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
            return entry()  # a plain layer, such as nn.Softplus, would take `spec` for its first option
    return entry(replace(spec, width=width) if width else spec)


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """A linear layer with the initial weights of Swin and ViT."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def layer_norm(spec: BlockSpec) -> nn.Module:
    return LayerNorm(spec.width, spec.norm_eps)


def rms_norm(spec: BlockSpec) -> nn.Module:
    from timm.layers import RmsNorm

    return RmsNorm(spec.width, spec.norm_eps)


class BatchNorm(nn.BatchNorm1d):
    def __init__(self, spec: BlockSpec) -> None:
        super().__init__(spec.width, spec.norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).view(x.shape)


def timm_act(spec: BlockSpec) -> nn.Module:
    if spec.act == "gelu":
        return nn.GELU()
    from timm.layers import create_act_layer, set_layer_config

    with set_layer_config(exportable=True):
        act: nn.Module = create_act_layer(spec.act)
    return act


def layer_scale(spec: BlockSpec) -> nn.Module | None:
    if spec.layer_scale is None:
        return None
    from timm.layers import LayerScale

    return LayerScale(spec.width, spec.layer_scale)
