"""Tries the parts of a recipe that can fail, on made-up images, before any trial is trained."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pickle import UnpicklingError

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.errors import InputError, InvalidSettings, cause_of, suggest
from ablate.formatting import listed
from ablate.models.family import Architecture, DataShape
from ablate.models.probing.roles import roles_of
from ablate.study.train import OPTIMIZERS, TrainSpec
from ablate.training.batches.batches import per_channel
from ablate.training.loss.objective import Objective, asks_for, own_callable
from ablate.training.loss.teacher import Teacher
from ablate.training.optim.freezing import freeze, matches
from ablate.training.optim.optimisers import make_optimizer, restore_optimizer
from ablate.training.predictor import has_same_outputs
from ablate.training.randomness import OwnRandomState

IMAGES, TRIES = 4, 12
USUAL = {"loss": "cross_entropy", "optimizer_args": {}, "freeze": "none", "layer_decay": 1, "teacher": None}


def unusual_parts(recipe: TrainSpec) -> str:
    """The same for recipes that pass or fail together, and empty for one that cannot fail."""
    parts = {key: getattr(recipe, key) for key, usual in USUAL.items() if getattr(recipe, key) != usual}
    if not parts and not recipe.has_own_augmentation and recipe.optimizer in OPTIMIZERS:
        return ""
    mixes, kinds = bool(recipe.mixup or recipe.cutmix), parts | {"layer_decay": recipe.layer_decay < 1}
    return repr([kinds, recipe.augment, recipe.optimizer, recipe.teacher_factory, mixes])


@contextmanager
def _blamed(key: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        raise InvalidSettings([(f"train.{key}", cause_of(error) + advice)]) from error


def dry_run(architecture: Architecture, recipe: TrainSpec, teacher: Teacher | None) -> list[str]:
    """Raises InvalidSettings. Returns remarks on what works, but may not be meant."""
    shape, cpu = architecture.shape, torch.device("cpu")
    count = IMAGES + 1 if shape.classes == IMAGES else IMAGES  # or class numbers could pass for a row of probabilities
    with OwnRandomState().entered(), torch.inference_mode(False), torch.enable_grad():
        net = architecture.build().train()
        with _blamed("freeze"):
            _freeze(net, recipe)
        for key in ("loss", "augment"):
            with _blamed(key):
                own_callable(getattr(recipe, key), cpu)
        with _blamed("teacher", ". List the plugins that it needs" if teacher and teacher.config.plugins else ""):
            if teacher and not has_same_outputs(teacher.built_by(recipe.teacher_factory)):
                raise InputError("the study's code is not the code that this model was trained with")
            half = per_channel([0.5] * shape.channels, cpu)
            objective = Objective(net, recipe, np.arange(shape.classes), (half, half), teacher)
        images = 2 * torch.rand(count, shape.channels, *shape.image_size) - 1
        targets, advice = torch.arange(count) % shape.classes, ""
        if recipe.mixup or recipe.cutmix:
            targets = F.one_hot(targets, shape.classes).float()
            advice = ". Under Mixup or CutMix, the targets are probabilities: [batch, classes]"
        with _blamed("augment", advice):
            _require_pixels(objective, images, targets)
            images, targets = objective.augmented(images, targets)
        with _blamed("augment" if recipe.has_own_augmentation and not recipe.has_own_loss else "loss", advice):
            objective.summed_loss(net(images), images, targets).backward()
        with _blamed("loss"):
            _require_logits(own_callable(recipe.loss, cpu), shape, targets)
        with _blamed("optimizer_args" if recipe.optimizer_args and recipe.optimizer in OPTIMIZERS else "optimizer"):
            _step_and_resume(net, recipe)
    return _beyond_its_backbone(net) if recipe.freeze == "backbone" else []


def _require_pixels(objective: Objective, images: Tensor, targets: Tensor) -> None:
    """A pipeline that ends in `Normalize` would train on other values than are scored."""
    black = torch.full_like(images, -1)  # as 0.5 and 0.5 normalise it
    # In every try, as a random change of brightness may also go below black.
    if all(objective.augmented(black, targets.clone())[0].median() < -1.4 for _ in range(TRIES)):
        raise InputError("it seems to normalise the images; return pixels from 0 to 1, and see model.normalise")


def _require_logits(loss: Callable[..., Tensor] | None, shape: DataShape, targets: Tensor) -> None:
    """On logits, `nll_loss` raises no error, and falls without end."""
    are_classes = isinstance(targets, Tensor) and targets.ndim == 1 and targets.dtype == torch.long
    if loss is None or asks_for(loss, 2, "outputs") or not are_classes:
        return
    certain = 100 * F.one_hot(targets, shape.classes).float()
    if loss(certain.requires_grad_(), targets) < -50:
        raise InputError("it falls without end as the logits grow; if it expects log-probabilities, apply log_softmax")


def _beyond_its_backbone(net: nn.Module) -> list[str]:
    """Where a layer has that name, a head of several layers would be left with random ones that never learn."""
    names, head = [name for name, _ in net.named_parameters()], roles_of(net).head
    others = dict.fromkeys(name.rpartition(".")[0] or name for name in names if not matches(name, ["backbone", *head]))
    if not others or not any(matches(name, ["backbone"]) for name in names):
        return []
    return [f"`train.freeze: backbone` also freezes {listed(others)}. For that layer alone, write `[backbone]`."]


def _freeze(net: nn.Module, recipe: TrainSpec) -> None:
    names = [name for name, _ in net.named_parameters()]
    for pattern in recipe.freeze if isinstance(recipe.freeze, tuple) else ():
        if not any(matches(name, [pattern]) for name in names):
            if pattern == "backbone":
                raise InputError("no layer has this name; for all but the head, write `backbone` without a list")
            layers = dict.fromkeys(".".join(name.split(".")[: pattern.count(".") + 1]) for name in names)
            raise InputError(f"{pattern!r} matches no parameter; {suggest(pattern, ['backbone', *layers])}")
    freeze(net, recipe.freeze)
    if not any(parameter.requires_grad for parameter in net.parameters()):
        raise InputError("it leaves no parameter to train")


def _step_and_resume(net: nn.Module, recipe: TrainSpec) -> None:
    optimizer, file = make_optimizer(net, recipe, steps_per_epoch=1), io.BytesIO()
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    try:
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except UnpicklingError:
        raise InputError("a checkpoint cannot hold its state; keep to tensors, numbers, lists and dicts") from None
    restore_optimizer(optimizer, saved)
