"""The training step, from picking its batch to the optimiser's update. A CPU calls it, and a GPU replays it."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ablate.models.batch_norm import SharedStatistics, batch_norms
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches, Chunk
from ablate.training.batches.transfer import send
from ablate.training.casting import CastTogether
from ablate.training.compiling import Compiler
from ablate.training.device import use_precision
from ablate.training.loss.objective import Objective
from ablate.training.loss.teacher import Teacher
from ablate.training.optim.ema import WeightAverage
from ablate.training.optim.freezing import freeze
from ablate.training.optim.optimisers import CAPTURABLE, make_optimizer, set_rate

Gradients = list[Tensor | None]  # one for each parameter


@dataclass(frozen=True)
class Inputs:
    """The batches and rates of some steps, at addresses that stay the same."""

    images: Tensor  # [steps, this process's share of a batch, C, H, W]
    targets: Tensor
    rates: Tensor  # [steps]
    position: Tensor  # [1]: the next step's
    batch_size: int  # over all processes

    @classmethod
    def with_room_for(cls, chunk: Chunk) -> Self:
        images, targets = torch.empty_like(chunk.images), torch.empty_like(chunk.targets)
        return cls(
            images, targets, images.new_empty(len(images)), images.new_zeros(1, dtype=torch.long), chunk.batch_size
        )

    def load(self, chunk: Chunk, rates: np.ndarray) -> None:
        steps = len(rates)
        self.images[:steps], self.targets[:steps] = chunk.images, chunk.targets
        self.rates[:steps] = send(rates.astype(np.float32), self.rates.device)
        self.position.zero_()

    def pick(self) -> list[Tensor]:
        picked = [each.index_select(0, self.position)[0] for each in (self.images, self.targets, self.rates)]
        self.position.add_(1)
        return picked


class Step:
    """A graph freezes every Python number, branch and address. So what varies from step to step is in a tensor."""

    def __init__(
        self,
        net: nn.Module,
        recipe: TrainSpec,
        batches: Batches,
        *,
        passes: int,
        compiler: Compiler,
        is_ours: bool,
        teacher: Teacher | None = None,
    ) -> None:
        """A model with BatchNorm takes its batch in one pass, whatever `passes` is."""
        self.net, self._recipe, self._compiler, self._world_size = net, recipe, compiler, batches.world_size
        self._device, labels = batches.device, batches.dataset.train.labels
        self._frozen_norms = freeze(net, recipe.freeze)
        self.objective = Objective(net, recipe, labels, batches.statistics, teacher)
        self.average = WeightAverage(net, recipe.ema, self._frozen_norms) if recipe.ema else None
        self.parameters = list(net.parameters())
        self.has_batch_norm = bool(batch_norms(net))
        self._passes = 1 if self.has_batch_norm else passes
        self._forward: Any = net
        if self._world_size > 1:
            self._statistics = SharedStatistics(net)
            self._forward = DistributedDataParallel(
                net, gradient_as_bucket_view=True, find_unused_parameters=not is_ours
            )
        # Between processes, gradients are to be sent layer by layer. Other people's layers may want their own types.
        # And a frozen layer that was cast with the others would have gradients computed for it.
        casts_together = is_ours and self._world_size == 1 and recipe.freeze == "none"
        self._cast_together = CastTogether(net) if casts_together else None
        self.dtype = use_precision(self._device, recipe.precision)
        self.optimizer = make_optimizer(net, recipe, recipe.steps_per_epoch(len(labels)))
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=self.dtype == torch.float16)
        self.includes_update = recipe.optimizer in CAPTURABLE
        self.loss = torch.zeros((), device=self._device)  # summed over this process's images

    def start_epoch(self) -> None:
        self.net.train()
        for layer in self._frozen_norms:
            layer.eval()
        self.loss.zero_()

    def __call__(self, inputs: Inputs) -> Gradients:
        """All of the step that a graph can hold. `finish` does the rest."""
        images, targets, rate = inputs.pick()
        self._backward(*self.objective.augmented(images, targets), inputs.batch_size)
        gradients = [parameter.grad for parameter in self.parameters]
        if self.includes_update:
            self._update(rate)
        self.optimizer.zero_grad()
        return gradients

    def finish(self, gradients: Gradients, rate: float) -> None:
        """The update of an optimiser that computes in Python."""
        if not self.includes_update:
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient
            self._update(rate)
            self.optimizer.zero_grad()

    def abandon(self) -> None:
        """After a call that raised half-way."""
        self.optimizer.zero_grad()
        if self.scaler.is_enabled():
            self.scaler._per_optimizer_states.clear()

    def state_tensors(self) -> list[Tensor]:
        """All that a call changes, besides the parameters and its inputs' position."""
        changed: list[Any] = [self.loss, *self.net.buffers()]
        if self.includes_update:
            changed += [value for state in self.optimizer.state.values() for value in state.values()]
            if self.average:
                changed += self.average.sums
            if self.scaler.is_enabled():
                changed += [self.scaler._scale, self.scaler._growth_tracker]
        return [value for value in changed if isinstance(value, Tensor)]

    def autocast(self) -> Any:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self._device.type, self.dtype, cache_enabled=False)  # a graph cannot hold its cache

    def _backward(self, images: Tensor, targets: Tensor, batch_size: int) -> None:
        weight = 1.0
        if not len(images):  # a short last batch can leave a process nothing, and the others wait for its gradient
            images, targets = (each.new_zeros(1, *each.shape[1:]) for each in (images, targets))
            weight = 0.0
        if self._world_size > 1:
            self._statistics.weight = weight
        parts = list(zip(images.chunk(self._passes), targets.chunk(self._passes), strict=True))
        for index, (inputs, labels) in enumerate(parts, 1):
            with self._forward.no_sync() if self._world_size > 1 and index < len(parts) else nullcontext():
                with self.autocast(), self._compiler.for_pass(len(inputs)):
                    loss = self.objective.summed_loss(self._outputs(inputs), inputs, labels)
                # Processes' gradients are averaged, so this makes the mean over the whole batch.
                self.scaler.scale(loss * (weight * self._world_size / batch_size)).backward()
            self.loss.add_(loss.detach(), alpha=weight)

    def _outputs(self, images: Tensor) -> Any:
        if self._cast_together and self.dtype != torch.float32 and not self._compiler.has_compiled:
            return self._cast_together(images, self.dtype)
        return self._forward(images)

    def _update(self, rate: Tensor | float) -> None:
        if self._recipe.clip_grad:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self._recipe.clip_grad, foreach=True)
        set_rate(self.optimizer, rate)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average:
            self.average.update()
