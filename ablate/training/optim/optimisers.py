"""Optimisers and learning rates, set up from a recipe."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ablate.errors import InputError
from ablate.models.probing.roles import roles_of
from ablate.study.train import TrainSpec
from ablate.training.optim.scaled_muon import ScaledMuon
from ablate.usercode.references import callable_named, is_reference, parameters_of

FUSED = ("adamw", "adam", "sgd")
CAPTURABLE = ("scaled_muon", *FUSED)  # they take the rate as a tensor, and count their steps on the device
LAYER_SIZE = 12  # parameters, as in a transformer's block
EXECUTION_KEYS = ("fused", "foreach", "capturable")  # of a group: these follow the device, and not a checkpoint


def make_optimizer(net: nn.Module, recipe: TrainSpec, steps_per_epoch: int) -> Optimizer:
    optimizer, roles = _optimizer(net, recipe, steps_per_epoch), roles_of(net)
    decayed = {
        parameter for group in optimizer.param_groups if group.get("weight_decay") for parameter in group["params"]
    }
    tables = {parameter for name, parameter in net.named_parameters() if name in roles.tables}
    for group in _set_apart(optimizer, decayed & tables):
        group["weight_decay"] = 0.0
    head = roles.head_parameters(net)
    scales = _layer_scales(net, recipe.layer_decay, head) | dict.fromkeys(head, recipe.head_lr_factor)
    for scale in sorted(set(scales.values()) - {1}):
        for group in _set_apart(optimizer, {parameter for parameter, own in scales.items() if own == scale}):
            group["lr_scale"] = scale * group.get("lr_scale", 1)
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    return optimizer


def _layer_scales(net: nn.Module, decay: float, head: set[Tensor]) -> dict[Tensor, float]:
    if decay == 1:
        return {}
    if hasattr(net, "group_matcher"):
        from timm.optim import param_groups_layer_decay

        groups = param_groups_layer_decay(net, layer_decay=decay)
        return {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    # As timm does it, but timm would not know the head.
    trunk = [parameter for parameter in net.parameters() if parameter not in head]
    layers = math.ceil(len(trunk) / LAYER_SIZE)
    return {parameter: decay ** (layers - at // LAYER_SIZE) for at, parameter in enumerate(trunk)}


def _optimizer(net: nn.Module, recipe: TrainSpec, steps_per_epoch: int) -> Optimizer:
    arguments = dict(recipe.optimizer_args)
    arguments |= {name: tuple(each) for name, each in arguments.items() if isinstance(each, list)}  # YAML has no tuples
    if is_reference(recipe.optimizer):
        return _own_optimizer(net, recipe, arguments)
    if recipe.optimizer == "scaled_muon":
        if arguments:
            raise InputError("scaled_muon takes none; name their optimiser in train.optimizer")
        steps, exact = recipe.epochs * steps_per_epoch, recipe.precision == "fp32"
        return ScaledMuon(net, lr=recipe.lr, weight_decay=recipe.weight_decay, steps=steps, full_precision=exact)
    from timm.optim import create_optimizer_v2, get_optimizer_info  # timm takes seconds to load

    takes = get_optimizer_info(recipe.optimizer)
    for name, is_taken in {"momentum": takes.has_momentum, "betas": takes.has_betas, "eps": takes.has_eps}.items():
        if name in arguments and not is_taken:
            raise InputError(f"timm would ignore `{name}` for {recipe.optimizer}")
    options: dict[str, Any] = {"fused": True} if recipe.optimizer in FUSED else {}
    if recipe.optimizer in ("adam", "adamw"):
        options["capturable"] = next(net.parameters()).is_cuda
    if recipe.optimizer == "lamb":
        options["max_grad_norm"] = recipe.lamb_clip or None
    optimizer: Any = create_optimizer_v2(
        net, recipe.optimizer, lr=recipe.lr, weight_decay=recipe.weight_decay, **options | arguments
    )
    optimizer._warned_capturable_if_run_uncaptured = True  # the first steps and a short batch are meant to be eager
    if recipe.optimizer == "sgd":  # fused, it would leave the momentum unset if the loss scaler skipped the first step
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _own_optimizer(net: nn.Module, recipe: TrainSpec, arguments: dict[str, Any]) -> Optimizer:
    from timm.optim import param_groups_weight_decay

    make = callable_named(recipe.optimizer)
    spared: set[str] = getattr(net, "no_weight_decay", set)()
    if "weight_decay" in parameters_of(make):
        arguments["weight_decay"] = recipe.weight_decay
    groups = param_groups_weight_decay(net, recipe.weight_decay, no_weight_decay_list=spared)
    if not isinstance(optimizer := make(groups, lr=recipe.lr, **arguments), Optimizer):
        raise InputError(f"it gives {type(optimizer).__name__}, and not a torch.optim.Optimizer")
    for group in optimizer.param_groups:  # or the schedule would overwrite the rates that the user's code has set
        if isinstance(rate := group.get("lr"), int | float) and rate != recipe.lr:
            group["lr_scale"] = rate / recipe.lr
    return optimizer


def _set_apart(optimizer: Optimizer, chosen: set[Tensor]) -> list[dict[str, Any]]:
    """Moves them to new groups with the same settings, and returns these."""
    count = len(optimizer.param_groups)
    for group in list(optimizer.param_groups):
        if own := [parameter for parameter in group["params"] if parameter in chosen]:
            group["params"] = [parameter for parameter in group["params"] if parameter not in chosen]
            optimizer.add_param_group(group | {"params": own})
    return optimizer.param_groups[count:]


def restore_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """This replaces its tensors, so it comes before any capture."""
    own = optimizer.state_dict()
    in_use = [group for group in saved["param_groups"] if group["params"]]
    groups = [
        ours | {key: value for key, value in theirs.items() if key not in EXECUTION_KEYS}
        for ours, theirs in zip(own["param_groups"], in_use, strict=True)
    ]
    optimizer.load_state_dict(saved | {"state": own["state"] | saved["state"], "param_groups": groups})


def set_rate(optimizer: Optimizer, rate: Tensor | float) -> None:
    """Each group gets it times its `lr_scale`."""
    rates = {1: rate}
    for group in optimizer.param_groups:
        if (scale := group.get("lr_scale", 1)) not in rates:
            rates[scale] = rate * scale
        group["lr"] = rates[scale]


def learning_rates(recipe: TrainSpec, steps_per_epoch: int, steps: np.ndarray) -> np.ndarray:
    """They depend on the steps' numbers alone, so a checkpoint needs nothing of them."""
    total = recipe.epochs * steps_per_epoch
    share = recipe.warmup if recipe.warmup_epochs is None else recipe.warmup_epochs / recipe.epochs
    warmup = min(round(total * share), total - 1)
    done = (steps - warmup) / (total - warmup)
    left = (1 + np.cos(np.pi * done)) / 2 if recipe.schedule == "cosine" else 1 - done
    lowest = recipe.lr if recipe.schedule == "constant" else recipe.min_lr
    return np.where(steps < warmup, recipe.lr * (steps + 1) / (warmup + 1), lowest + (recipe.lr - lowest) * left)
