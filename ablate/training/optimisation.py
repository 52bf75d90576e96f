"""Optimisers and schedules, set up from a recipe."""

from typing import Any

import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from timm.scheduler.scheduler import Scheduler
from torch import nn

from ablate.study.train import TrainSpec
from ablate.training.scaled_muon import ScaledMuon

FUSED = ("adamw", "adam")  # fused SGD never sets its momentum if the loss scaler skips the first step


def make_optimizer(net: nn.Module, recipe: TrainSpec, steps_per_epoch: int) -> torch.optim.Optimizer:
    if recipe.optimizer == "scaled_muon":
        return ScaledMuon(net, lr=recipe.lr, weight_decay=recipe.weight_decay, steps=recipe.epochs * steps_per_epoch)
    options: dict[str, Any] = {"fused": True} if recipe.optimizer in FUSED else {}
    if recipe.optimizer == "lamb":
        options["max_grad_norm"] = recipe.lamb_clip or None
    return create_optimizer_v2(net, recipe.optimizer, lr=recipe.lr, weight_decay=recipe.weight_decay, **options)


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
