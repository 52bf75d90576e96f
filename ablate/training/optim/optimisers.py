"""Optimisers and schedules, set up from a recipe."""

from typing import Any

import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import nn

from ablate.study.train import TrainSpec
from ablate.training.optim.scaled_muon import ScaledMuon

FUSED = ("adamw", "adam")  # fused SGD never sets its momentum if the loss scaler skips the first step


def make_optimizer(net: nn.Module, recipe: TrainSpec, steps_per_epoch: int) -> torch.optim.Optimizer:
    optimizer = _optimizer(net, recipe, steps_per_epoch)
    if recipe.head_lr_factor != 1:
        _set_head_apart(optimizer, net, recipe.head_lr_factor)
    return optimizer


def _optimizer(net: nn.Module, recipe: TrainSpec, steps_per_epoch: int) -> torch.optim.Optimizer:
    if recipe.optimizer == "scaled_muon":
        return ScaledMuon(net, lr=recipe.lr, weight_decay=recipe.weight_decay, steps=recipe.epochs * steps_per_epoch)
    options: dict[str, Any] = {"fused": True} if recipe.optimizer in FUSED else {}
    if recipe.optimizer == "lamb":
        options["max_grad_norm"] = recipe.lamb_clip or None
    return create_optimizer_v2(net, recipe.optimizer, lr=recipe.lr, weight_decay=recipe.weight_decay, **options)


def _set_head_apart(optimizer: torch.optim.Optimizer, net: nn.Module, factor: float) -> None:
    """The head is the last layer with a matrix. The schedule multiplies a group's rate by its `lr_scale`."""
    layers = [layer for layer in net.modules() if any(p.ndim > 1 for p in layer.parameters(recurse=False))]
    head = {parameter for layer in layers[-1:] for parameter in layer.parameters(recurse=False)}
    for group in list(optimizer.param_groups):
        if own := [parameter for parameter in group["params"] if parameter in head]:
            group["params"] = [parameter for parameter in group["params"] if parameter not in head]
            optimizer.add_param_group(group | {"params": own, "lr_scale": factor})


def make_schedule(optimizer: torch.optim.Optimizer, recipe: TrainSpec, steps_per_epoch: int) -> Scheduler:
    """The learning rate depends on the step's number alone, so a checkpoint needs nothing of it."""
    total = recipe.epochs * steps_per_epoch
    share = recipe.warmup if recipe.warmup_epochs is None else recipe.warmup_epochs / recipe.epochs
    warmup = min(round(total * share), total - 1)
    options: dict[str, Any] = {
        "t_initial": total - warmup,
        "lr_min": recipe.lr if recipe.schedule == "constant" else recipe.min_lr,
        "warmup_t": warmup,
        "warmup_lr_init": recipe.lr / (warmup + 1),
        "warmup_prefix": True,
        "t_in_epochs": False,
    }
    if recipe.schedule == "cosine":
        return CosineLRScheduler(optimizer, **options)
    return PolyLRScheduler(optimizer, power=1.0, **options)
