"""The training loop: epochs of steps, scoring, and the state that a checkpoint holds."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ablate.data.dataset import Split
from ablate.models.family import Architecture
from ablate.models.pretrained.weights import StateDict
from ablate.study.train import OPTIMIZERS, TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.batches.draws import share
from ablate.training.compiling import Compiler
from ablate.training.graph import Replayer
from ablate.training.lanes import CudaLane, Lane, Work, to_the_end
from ablate.training.loss.teacher import Teacher
from ablate.training.optim.optimisers import learning_rates, restore_optimizer
from ablate.training.python_state import PythonState, keeps_python_state
from ablate.training.randomness import seed_everything
from ablate.training.step import Inputs, Step


class Diverged(Exception):
    pass


@dataclass(frozen=True)
class Execution:
    """How a trial is run. None of it changes what is learnt, beyond rounding."""

    micro_batches: int = 1
    compile: str = "auto"
    graphs: bool = True
    scoring_batch_size: int = 0  # at least
    lane: Lane = field(default_factory=Lane)
    clock: Callable[[], float] = time.perf_counter  # the trial's share of its device's time
    until: int | None = None  # the epoch after which it will pause


class Trainer:
    """Make and drive it inside its lane."""

    def __init__(
        self,
        architecture: Architecture,
        recipe: TrainSpec,
        seed: int,
        batches: Batches,
        execution: Execution | None = None,
        pretrained: StateDict | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self.execution = execution = execution or Execution()
        self.recipe, self.seed, self.batches, self._lane = recipe, seed, batches, execution.lane
        self.device, self.world_size = batches.device, batches.world_size
        seed_everything(seed)
        self.net = architecture.build(pretrained).to(self.device)
        self._is_ours = not architecture.uses_outside_code
        self.compiler = Compiler(self.net, execution.compile, self.device, execution.clock)
        passes = execution.micro_batches
        self.step = Step(
            self.net, recipe, batches, passes=passes, compiler=self.compiler, is_ours=self._is_ours, teacher=teacher
        )
        self._architecture = architecture
        others = self.step.objective.outside_code
        if recipe.optimizer not in OPTIMIZERS:
            others["train.optimizer"] = self.step.optimizer
        self._python_state = PythonState(self.net, others) if others or not self._is_ours else None
        self.replayer: Replayer | None = None  # made with the first batch
        self.steps_per_epoch = recipe.steps_per_epoch(len(batches.dataset.train))
        self.epoch = 0  # finished epochs
        # Without activations to keep, twice the training batch fits.
        self.scoring_batch_size = max(
            2 * recipe.batch_size // (passes * self.world_size), execution.scoring_batch_size, 1
        )

    def train_epoch(self) -> float:
        return to_the_end(self.training(), self._lane)

    def predict(self, split: Split) -> np.ndarray:
        return to_the_end(self.predicting(split), self._lane)

    def training(self) -> Work[float]:
        """One epoch, and its mean loss. Only its end reads from the device."""
        images = 0
        for batch_size in self.steps():
            images += batch_size
            yield self._lane.after_step()
        self.epoch += 1
        yield self._lane.is_idle
        mean = self._summed(self.step.loss).item() / images
        if not math.isfinite(mean):
            raise Diverged(f"the training loss was {mean} in epoch {self.epoch}")
        return mean

    def steps(self) -> Iterator[int]:
        """Queues the next epoch's steps, and gives each one's batch size."""
        # Each epoch starts from its own seed, so a resumed trial draws what an undisturbed one would have.
        seed_everything(self.seed, self.epoch + 1, self.batches.rank)
        self.step.start_epoch()
        if self.replayer:
            self.replayer.check_model()
        taken = self.steps_per_epoch * self.epoch
        total = self.steps_per_epoch * (self.execution.until or self.recipe.epochs)
        for chunk in self.batches.train(self.recipe, self.seed, self.epoch):
            if chunk.batch_size == 1 and self.step.has_batch_norm:
                continue  # a last image has no statistics to give. It is another one in each epoch.
            rates = learning_rates(self.recipe, self.steps_per_epoch, taken + np.arange(len(chunk.images)))
            self.replayer = replayer = self.replayer or self._replayer(Inputs.with_room_for(chunk))
            is_short = chunk.batch_size != replayer.inputs.batch_size
            inputs = Inputs.with_room_for(chunk) if is_short else replayer.inputs
            inputs.load(chunk, rates)
            for rate in rates.tolist():
                if is_short:
                    self.step.finish(self.step(inputs), rate)
                else:
                    if replayer.may_compile and self.compiler.is_due(total - taken):
                        replayer.start_over()
                        self.compiler.compile()
                    replayer.take(rate)
                taken += 1
                yield inputs.batch_size

    def _replayer(self, inputs: Inputs) -> Replayer:
        may_capture = self.execution.graphs and self.world_size == 1
        lane = self._lane if may_capture and isinstance(self._lane, CudaLane) else None
        return Replayer(self.step, inputs, lane, is_ours=self._python_state is None)

    def predicting(self, split: Split) -> Work[np.ndarray]:
        """The logits of every image, [N, classes], in each process."""
        with self._as_scored():
            return (yield from self._predicting(split))

    def _as_scored(self) -> AbstractContextManager[None]:
        return self.step.average.applied() if self.step.average and self.epoch else nullcontext()

    def _predicting(self, split: Split) -> Work[np.ndarray]:
        if self.world_size > 1:  # running statistics are saved from the first process
            saved = self.net.state_dict()
            for name, buffer in self.net.named_buffers():
                if name in saved:
                    dist.broadcast(buffer, 0)
        logits = torch.zeros(len(split), len(self.batches.dataset.classes), device=self.device)
        row = share(len(split), self.batches.rank, self.world_size).start
        for part in self.logits_by_batch(split):
            logits[row : row + len(part)] = part
            row += len(part)
            yield self._lane.after_step()
        is_finite = self._summed(logits).isfinite().all()
        yield self._lane.is_idle
        if not is_finite:
            raise Diverged(f"the model's outputs were not finite after epoch {self.epoch}")
        return logits.cpu().numpy()

    @torch.no_grad()
    def logits_by_batch(self, split: Split) -> Iterator[Tensor]:
        """Of this process's share of the split."""
        self.net.eval()
        for images, _ in self.batches.evaluate(split, self.scoring_batch_size):
            with self.step.autocast(), self.compiler.bypassed():
                logits = self.step.objective.logits(self.net(images))
            yield logits

    def weights(self) -> dict[str, Any]:
        """Those that are scored, on the host."""
        with self._as_scored():
            return copy.deepcopy(self._state_dict()) if self.step.average else self._state_dict()

    def _state_dict(self) -> dict[str, Any]:
        weights = self.net.state_dict()
        weights.update(_on_host(dict(weights)))  # in place, as it also holds the layers' versions
        return weights

    def state(self) -> dict[str, Any]:
        """On the host. On a CPU it shares the trainer's tensors, so save it before the next step."""
        optimizer, scaler = _on_host(self.step.optimizer.state_dict()), self.step.scaler.state_dict()
        python = self._python_state.saved() if self._python_state else []
        if python and self.world_size > 1:  # each process has its own, and only the first one's is saved
            python = None
        state = {"epoch": self.epoch, "net": self._state_dict(), "optimizer": optimizer, "scaler": scaler}
        return state | {"python": python, "ema": _on_host(self.step.average.sums) if self.step.average else []}

    def can_restore(self, state: dict[str, Any]) -> bool:
        """Whether it holds all that the model had changed."""
        if "python" in state:
            return state["python"] is not None
        return self._is_ours or not keeps_python_state(self._architecture)

    def restore(self, state: dict[str, Any]) -> None:
        """Before the first step."""
        self.epoch = state["epoch"]
        self.net.load_state_dict(state["net"])
        if self.step.average:
            for own, saved in zip(self.step.average.sums, state["ema"], strict=True):
                own.copy_(saved)
        if self._python_state:
            self._python_state.restore(state.get("python", []))
        restore_optimizer(self.step.optimizer, state["optimizer"])
        if state["scaler"]:  # empty if the earlier epochs ran on a device that needs no loss scaling
            self.step.scaler.load_state_dict(state["scaler"])

    def _summed(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor


def _on_host(state: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, state)
