"""A user's losses, augmentations and optimisers."""

import os
import random
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


def focal(logits, targets):
    losses = F.cross_entropy(logits, targets, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def with_auxiliary(logits, targets, outputs):
    return F.cross_entropy(logits, targets) + 0.4 * F.cross_entropy(outputs["aux"], targets)


class WarmingLoss(nn.Module):
    """It counts on the device."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, logits, targets):
        return F.cross_entropy(logits * self.steps.add_(1).clamp(max=12) / 12, targets)


class CountingLoss:
    """It counts in Python."""

    def __init__(self):
        self.steps = 0

    def __call__(self, logits, targets):
        self.steps += 1
        return F.cross_entropy(logits * min(self.steps / 12, 1), targets)


def noise(images):
    return images + 0.1 * torch.randn_like(images)


def random_gain(images):
    return images * random.uniform(0.5, 1)


def blend(images, targets):
    targets = F.one_hot(targets, 10).float()
    return images.lerp(images.roll(1, 0), 0.3), targets.lerp(targets.roll(1, 0), 0.3)


class SignMomentum(torch.optim.Optimizer):
    """It keeps a count outside its `state`."""

    def __init__(self, params, lr, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(parameter.grad, 1 - group["beta"])
                parameter -= group["lr"] / self.steps**0.25 * momentum.sign()


class Rebinding(torch.optim.SGD):
    def step(self):
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            parameter.data = parameter.data - 0.01 * parameter.grad


class Optimistic(torch.optim.SGD):
    """It keeps each gradient, with no copy, until the next step."""

    @torch.no_grad()
    def step(self):
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            parameter -= 0.01 * (2 * parameter.grad - self.state[parameter].get("last", 0))
            self.state[parameter]["last"] = parameter.grad


class Fatal(SignMomentum):
    """Kills its process, once, in the middle of a trial, and notes at which step the next process begins."""

    def step(self):
        fuse = Path(os.environ["FUSE"])
        if (note := fuse.with_name("killed.txt")).exists():
            note.rename(fuse.with_name("resumed")).write_text(str(self.steps))
        if self.steps == 10 and fuse.exists():
            fuse.rename(note)
            os.kill(os.getpid(), signal.SIGKILL)
        super().step()


class TwoHeads(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(1, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.aux, self.head = nn.Linear(64, num_classes), nn.Linear(64, num_classes)

    def forward(self, images):
        features = self.trunk(images)
        return {"logits": self.head(features), "aux": self.aux(features)}
