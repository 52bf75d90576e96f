"""Ablate and search vision architectures. torch and Ray load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ablate.analysis.stats.compare import compare
    from ablate.api import Run, load_run, run_study
    from ablate.errors import AblateError, InputError
    from ablate.models.api import build_model, load_weights, measure
    from ablate.models.windowed.layers import build_act, build_norm
    from ablate.models.windowed.specs import BlockSpec
    from ablate.registry import (
        register_act,
        register_block,
        register_downsample,
        register_mixer,
        register_mlp,
        register_norm,
        register_shift,
        register_stem,
    )
    from ablate.samplers.cost_aware import CostAwareSampler
    from ablate.training.predictor import load_model

_HOMES = {
    "AblateError": "errors",
    "BlockSpec": "models.windowed.specs",
    "CostAwareSampler": "samplers.cost_aware",
    "InputError": "errors",
    "Run": "api",
    "build_act": "models.windowed.layers",
    "build_model": "models.api",
    "build_norm": "models.windowed.layers",
    "compare": "analysis.stats.compare",
    "load_model": "training.predictor",
    "load_run": "api",
    "load_weights": "models.api",
    "measure": "models.api",
    "register_act": "registry",
    "register_block": "registry",
    "register_downsample": "registry",
    "register_mixer": "registry",
    "register_mlp": "registry",
    "register_norm": "registry",
    "register_shift": "registry",
    "register_stem": "registry",
    "run_study": "api",
}
__all__ = [
    "AblateError",
    "BlockSpec",
    "CostAwareSampler",
    "InputError",
    "Run",
    "build_act",
    "build_model",
    "build_norm",
    "compare",
    "load_model",
    "load_run",
    "load_weights",
    "measure",
    "register_act",
    "register_block",
    "register_downsample",
    "register_mixer",
    "register_mlp",
    "register_norm",
    "register_shift",
    "register_stem",
    "run_study",
]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("ablate.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'ablate' has no attribute {name!r}")
    return getattr(import_module(f"ablate.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
