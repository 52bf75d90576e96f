"""An Optuna sampler that knows each model's cost beforehand, and so has only accuracy to learn."""

from ablate.samplers.cost_aware.sampler import CostAwareSampler

__all__ = ["CostAwareSampler"]
