"""Tries the parts of a recipe that can fail, on made-up images, before any trial is trained."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ablate.errors import InputError, InvalidSettings, cause_of, suggest
from ablate.models.family import Architecture
from ablate.study.train import OPTIMIZERS, TrainSpec
from ablate.training.batches.batches import per_channel
from ablate.training.loss.objective import Objective, own_callable
from ablate.training.loss.teacher import Teacher
from ablate.training.optim.freezing import freeze, matches
from ablate.training.optim.optimisers import make_optimizer, restore_optimizer
from ablate.training.predictor import has_same_outputs
from ablate.training.randomness import OwnRandomState

IMAGES = 4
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


def dry_run(architecture: Architecture, recipe: TrainSpec, teacher: Teacher | None) -> None:
    """Raises InvalidSettings."""
    shape, cpu = architecture.shape, torch.device("cpu")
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
        images = 2 * torch.rand(IMAGES, shape.channels, *shape.image_size) - 1
        targets, advice = torch.arange(IMAGES) % shape.classes, ""
        if recipe.mixup or recipe.cutmix:
            targets = F.one_hot(targets, shape.classes).float()
            advice = ". Under Mixup or CutMix, the targets are probabilities: [batch, classes]"
        with _blamed("augment", advice):
            images, targets = objective.augmented(images, targets)
        with _blamed("augment" if recipe.has_own_augmentation and not recipe.has_own_loss else "loss", advice):
            objective.summed_loss(net(images), images, targets).backward()
        with _blamed("optimizer_args" if recipe.optimizer_args and recipe.optimizer in OPTIMIZERS else "optimizer"):
            _step_and_resume(net, recipe)


def _freeze(net: nn.Module, recipe: TrainSpec) -> None:
    names = [name for name, _ in net.named_parameters()]
    for pattern in recipe.freeze if isinstance(recipe.freeze, tuple) else ():
        if not any(matches(name, [pattern]) for name in names):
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
