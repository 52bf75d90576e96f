"""Ablate and search vision architectures. torch and Ray load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ablate.analysis.compare import compare
    from ablate.api import Run, load_run, run_study
    from ablate.errors import AblateError, InputError
    from ablate.models.api import build_model, load_weights, measure
    from ablate.models.exported import load_model
    from ablate.models.windowed.specs import BlockSpec
    from ablate.registry import register_block, register_mixer, register_shift
    from ablate.samplers.cost_aware import CostAwareSampler

_HOMES = {
    "AblateError": "errors",
    "BlockSpec": "models.windowed.specs",
    "CostAwareSampler": "samplers.cost_aware",
    "InputError": "errors",
    "Run": "api",
    "build_model": "models.api",
    "compare": "analysis.compare",
    "load_model": "models.exported",
    "load_run": "api",
    "load_weights": "models.api",
    "measure": "models.api",
    "register_block": "registry",
    "register_mixer": "registry",
    "register_shift": "registry",
    "run_study": "api",
}
__all__ = [
    "AblateError",
    "BlockSpec",
    "CostAwareSampler",
    "InputError",
    "Run",
    "build_model",
    "compare",
    "load_model",
    "load_run",
    "load_weights",
    "measure",
    "register_block",
    "register_mixer",
    "register_shift",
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
