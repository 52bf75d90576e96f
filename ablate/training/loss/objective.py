"""What a step minimises: cross-entropy or the user's loss, on the user's augmentation, with a teacher's logits."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablate.errors import InputError
from ablate.models.probing.outputs import take_logits_hook
from ablate.study.train import TrainSpec
from ablate.training.batches.transfer import send
from ablate.training.loss.teacher import Teacher
from ablate.usercode.references import callable_named, is_reference, parameters_of


def own_callable(setting: str, device: torch.device | str) -> Any:
    """None for one of our words. A class or an object gives each trial an instance of its own."""
    if not is_reference(setting):
        return None
    named = callable_named(setting)
    made = named() if isinstance(named, type) else copy.deepcopy(named)
    if isinstance(made, nn.Module) and any(parameter.requires_grad for parameter in made.parameters()):
        raise InputError("it has parameters, which nothing would train; keep them in the model")
    return made.to(device) if isinstance(made, nn.Module) else made


def asks_for(function: Callable[..., Any] | None, place: int, name: str) -> bool:
    """Whether it has a parameter at this place that needs a value, or that has this name."""
    if function is None:
        return False
    called = function.forward if isinstance(function, nn.Module) else function
    parameters = list(parameters_of.__wrapped__(called).values())  # uncached, as a dataclass has no hash
    return any(
        each.kind == each.POSITIONAL_OR_KEYWORD and (each.default is inspect.Parameter.empty or each.name == name)
        for each in parameters[place : place + 1]
    )


class Objective:
    def __init__(
        self,
        net: nn.Module,
        recipe: TrainSpec,
        labels: np.ndarray,
        statistics: tuple[Tensor, Tensor],
        teacher: Teacher | None,
    ) -> None:
        """`labels` are the training split's, and `statistics` are those that normalised the images, in 8-bit levels."""
        self._net, self._recipe, device = net, recipe, statistics[0].device
        self._mean, self._std = (each / 255 for each in statistics)
        self._loss, self._augment = own_callable(recipe.loss, device), own_callable(recipe.augment, device)
        self._gives_outputs = asks_for(self._loss, 2, "outputs")
        self._gives_targets = asks_for(self._augment, 1, "targets")
        # The network then returns all its outputs, since between processes only those that it returns get gradients.
        self._as_logits = take_logits_hook(net) if self._gives_outputs else None
        self._teacher = teacher.build(recipe.teacher_factory, device) if teacher else None
        self._class_weights = None
        if recipe.class_weights == "balanced":  # their mean over the training images is 1
            counts = send(np.bincount(labels).astype(np.float32), device)
            self._class_weights = counts.mean() / counts

    @property
    def outside_code(self) -> dict[str, Any]:
        """By setting, what it calls that may keep state in Python, or depend on Python."""
        teacher = self._teacher.net if self._teacher and self._teacher.uses_outside_code else None
        called = {"train.loss": self._loss, "train.augment": self._augment, "train.teacher": teacher}
        return {key: each for key, each in called.items() if each is not None}

    def logits(self, outputs: Any) -> Tensor:
        return self._as_logits(self._net, None, outputs) if self._as_logits else outputs

    @torch.no_grad()
    def augmented(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """By the user's code, which works on pixels from 0 to 1."""
        if self._augment is None or not len(images):
            return images, targets
        pixels = self._pixels(images).clamp_(0, 1)
        changed = self._augment(pixels, targets) if self._gives_targets else self._augment(pixels)
        if isinstance(changed, tuple | list) and len(changed) == 2:
            changed, targets = changed
        if not isinstance(changed, Tensor) or changed.shape != images.shape or not changed.is_floating_point():
            raise InputError(f"it must return floats of its images' shape, {list(images.shape)}, not {_kind(changed)}")
        return (changed - self._mean) / self._std, targets

    def summed_loss(self, outputs: Any, images: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(outputs)
        if self._loss is None:
            loss = self._cross_entropy(logits, targets)
        else:
            loss = len(images) * self._own_mean_loss(logits.float(), targets, outputs)
        if not self._teacher:
            return loss
        weight, temperature = self._recipe.teacher_weight, self._recipe.teacher_temperature
        ours = F.log_softmax(logits.float() / temperature, 1)
        theirs = F.log_softmax(self._teacher(self._pixels(images)).float() / temperature, 1)
        # The square keeps the gradient's size whatever the temperature is.
        return (1 - weight) * loss + weight * temperature**2 * F.kl_div(ours, theirs, reduction="sum", log_target=True)

    def _pixels(self, images: Tensor) -> Tensor:
        return torch.addcmul(self._mean, images, self._std)

    def _own_mean_loss(self, logits: Tensor, targets: Tensor, outputs: Any) -> Tensor:
        if self._gives_outputs:  # these may be in half precision, and so need autocast
            loss = self._loss(logits, targets, outputs)
        else:
            with torch.autocast(logits.device.type, enabled=False):  # a GPU's refuses `binary_cross_entropy`
                loss = self._loss(logits, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(f"it must return the batch's mean loss as a tensor of one number, not {_kind(loss)}")
        return loss.reshape(())

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothing, weights = self._recipe.label_smoothing, self._class_weights
        if weights is None:
            return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
        # By the image: torch's `weight` would also weigh the smoothing, and push every image toward the rare classes.
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return (losses * (weights[targets] if targets.ndim == 1 else (targets * weights).sum(1))).sum()


def _kind(value: Any) -> str:
    return f"{value.dtype} of the shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
