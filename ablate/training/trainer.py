"""The training loop."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ablate.data.draws import share
from ablate.data.splits import Split
from ablate.models.batch_norm import SharedStatistics, batch_norms
from ablate.models.checkpoints import State
from ablate.models.family import Architecture
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.casting import CastTogether
from ablate.training.compiling import Compiler
from ablate.training.device import use_precision
from ablate.training.optim.optimisers import make_optimizer, make_schedule


class Diverged(Exception):
    pass


@dataclass(frozen=True)
class Execution:
    """How a trial is run. None of it changes what is learnt, beyond rounding."""

    micro_batches: int = 1  # a model with BatchNorm takes its batch in one pass all the same
    compile: str = "auto"
    on_step: Callable[[], None] = lambda: None


def seed_everything(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)  # these two are for plugins
    random.seed(seed)


class Trainer:
    def __init__(
        self,
        architecture: Architecture,
        recipe: TrainSpec,
        seed: int,
        batches: Batches,
        execution: Execution | None = None,
        pretrained: State | None = None,
    ) -> None:
        self.recipe, self.seed, self.batches, self.execution = recipe, seed, batches, execution or Execution()
        self.device, self.world_size = batches.device, batches.world_size
        seed_everything(seed)
        self.net = architecture.build(pretrained).to(self.device)
        self.forward: Any = self.net
        self._has_batch_norm = bool(batch_norms(self.net))
        if self.world_size > 1:
            self._statistics = SharedStatistics(self.net)
            self.forward = DistributedDataParallel(
                self.net, gradient_as_bucket_view=True, find_unused_parameters=architecture.uses_outside_code
            )
        self.parameters = list(self.net.parameters())
        self.steps_per_epoch = recipe.steps_per_epoch(len(batches.dataset.train))
        self.optimizer = make_optimizer(self.net, recipe, self.steps_per_epoch)
        self.schedule = make_schedule(self.optimizer, recipe, self.steps_per_epoch)
        self.dtype = use_precision(self.device, recipe.precision)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.class_weights = self._balancing_weights() if recipe.class_weights == "balanced" else None
        self.epoch = 0  # finished epochs
        # Without activations to keep, twice the training batch fits.
        self.scoring_batch_size = max(2 * recipe.batch_size // (self.execution.micro_batches * self.world_size), 1)
        own = share(min(recipe.batch_size, len(batches.dataset.train)), batches.rank, self.world_size)
        self._passes = 1 if self._has_batch_norm else self.execution.micro_batches
        usual_size = math.ceil((own.stop - own.start) / self._passes)
        self.compiler = Compiler(self.net, self.execution.compile, usual_size, self.device)
        # Between processes, gradients are to be sent layer by layer. Other people's layers may want their own types.
        alone = self.world_size == 1 and not architecture.uses_outside_code
        self._cast_together = CastTogether(self.net) if alone else None

    def train_epoch(self) -> float:
        """The mean loss. Nothing waits for the GPU until the epoch ends."""
        # Each epoch starts from its own seed, so a resumed trial draws what an undisturbed one would have.
        seed_everything(self.seed, self.epoch + 1, self.batches.rank)
        self.net.train()
        loss = torch.zeros((), device=self.device)
        first, images = self.epoch * self.steps_per_epoch, 0
        for step, batch in enumerate(self.batches.train(self.recipe, self.seed, self.epoch), first):
            self.schedule.step_update(step)
            loss += self.step(*batch)
            images += batch[-1] if self._learns_from(batch[-1]) else 0
            self.execution.on_step()
            self.compiler.after_step(self.recipe.epochs * self.steps_per_epoch - step)
        self.epoch += 1
        mean = self._summed(loss).item() / images
        if not math.isfinite(mean):
            raise Diverged(f"the training loss was {mean} in epoch {self.epoch}")
        return mean

    def step(self, images: Tensor, targets: Tensor, batch_size: int) -> Tensor:
        """One update from this process's share of a batch of `batch_size`. Returns the share's summed loss."""
        weight, total = 1.0, torch.zeros((), device=self.device)
        if not self._learns_from(batch_size):
            return total
        if not len(images):  # a short last batch can leave a process nothing, and the others wait for its gradient
            images, targets, weight = (
                images.new_zeros(1, *images.shape[1:]),
                targets.new_zeros(1, *targets.shape[1:]),
                0,
            )
        if self.world_size > 1:
            self._statistics.weight = weight
        parts = list(zip(images.chunk(self._passes), targets.chunk(self._passes), strict=True))
        for index, (inputs, labels) in enumerate(parts, 1):
            with self.forward.no_sync() if self.world_size > 1 and index < len(parts) else nullcontext():
                with self._autocast():
                    loss = self._summed_loss(self._training_logits(inputs), labels)
                # Processes' gradients are averaged, so this makes the mean over the whole batch.
                self.scaler.scale(loss * (weight * self.world_size / batch_size)).backward()
            total.add_(loss.detach(), alpha=weight)
        if self.recipe.clip_grad:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_grad, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return total

    @torch.no_grad()
    def predict(self, split: Split) -> np.ndarray:
        """The logits of every image, [N, classes], in each process."""
        if self.world_size > 1:  # running statistics are saved from the first process
            for buffer in (self.net.get_buffer(n) for n, _ in self.net.named_buffers() if n in self.net.state_dict()):
                dist.broadcast(buffer, 0)
        logits = torch.zeros(len(split), len(self.batches.dataset.classes), device=self.device)
        row = share(len(split), self.batches.rank, self.world_size).start
        for part in self.logits_by_batch(split):
            logits[row : row + len(part)] = part
            row += len(part)
            self.execution.on_step()
        if not self._summed(logits).isfinite().all():
            raise Diverged(f"the model's outputs were not finite after epoch {self.epoch}")
        return logits.cpu().numpy()

    @torch.no_grad()
    def logits_by_batch(self, split: Split) -> Iterator[Tensor]:
        """Of this process's share of the split."""
        self.net.eval()
        for images, _ in self.batches.evaluate(split, self.scoring_batch_size):
            with self._autocast(), torch.compiler.set_stance("force_eager"):
                logits = self.net(images)
            yield logits

    def state(self) -> dict[str, Any]:
        parts = {"net": self.net, "optimizer": self.optimizer, "scaler": self.scaler}
        return {"epoch": self.epoch} | {name: part.state_dict() for name, part in parts.items()}  # type: ignore[attr-defined]

    def restore(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # empty if the earlier epochs ran on a device that needs no loss scaling
            self.scaler.load_state_dict(state["scaler"])

    def _training_logits(self, images: Tensor) -> Tensor:
        if self._cast_together and self.dtype != torch.float32 and not self.compiler.has_compiled:
            return self._cast_together(images, self.dtype)
        with self.compiler.for_batch(len(images)):
            return self.forward(images)

    def _learns_from(self, batch_size: int) -> bool:
        """BatchNorm has no statistics to take from a last batch of one image. It is another image in each epoch."""
        return batch_size > 1 or not self._has_batch_norm

    def _balancing_weights(self) -> Tensor:
        """Their mean over the training images is 1."""
        counts = torch.tensor(np.bincount(self.batches.dataset.train.labels), dtype=torch.float32, device=self.device)
        return counts.mean() / counts

    def _summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        smoothing, weights = self.recipe.label_smoothing, self.class_weights
        if weights is None:
            return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
        # By the image: torch's `weight` would also weigh the smoothing, and push every image toward the rare classes.
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return (losses * (weights[targets] if targets.ndim == 1 else (targets * weights).sum(1))).sum()

    def _autocast(self) -> Any:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def _summed(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor
