"""What timm's models and users' own have in common: a callable and its arguments, known only by running it."""

import json
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ablate.errors import InputError, InvalidSettings, cause_of
from ablate.memory import total_bytes
from ablate.models.checkpoints import State, require_match
from ablate.models.counting import count
from ablate.models.family import Architecture, Counts, DataShape, Description
from ablate.models.pretrained import Checkpoint
from ablate.registry import FACTORIES
from ablate.study.values import Size

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outside(Architecture):
    """A model whose code is not ours. Subclasses say how to create it, and how to fit a checkpoint to it."""

    name: str  # the same however the study spells it
    arguments: str  # as JSON, so that the model can be hashed
    shape: DataShape
    input_size: Size
    family: ClassVar[str]

    @property
    def args(self) -> dict[str, Any]:
        return json.loads(self.arguments)

    @property
    def from_data(self) -> dict[str, Any]:
        height, width = self.input_size
        size = height if height == width else self.input_size
        return {"num_classes": self.shape.classes, "in_chans": self.shape.channels, "img_size": size}

    @property
    def uses_outside_code(self) -> bool:
        return True

    @abstractmethod
    def _create(self) -> nn.Module: ...

    @abstractmethod
    def _adapted(self, net: nn.Module, state: State) -> State:
        """A checkpoint's tensors, as far as they can be fitted to `net`, and those that `net` is to keep."""

    def _build(self, pretrained: State | None) -> nn.Module:
        if not isinstance(net := self._create(), nn.Module):
            raise InputError(f"it returns {type(net).__name__}, and not a torch.nn.Module")
        if any(map(nn.parameter.is_lazy, net.state_dict().values())):
            with torch.no_grad():
                net.eval()(self._images(1))
            net.train()
        if pretrained:
            state = self._adapted(net, dict(pretrained))
            require_match(net, state)
            net.load_state_dict(state)
        return net

    def require_fit(self, checkpoint: Checkpoint) -> None:
        with torch.random.fork_rng(devices=[]):
            self._build(checkpoint.state)

    def count(self) -> Counts:
        if isinstance(counts := _counts_or_fault(self, FACTORIES.revision), InvalidSettings):
            raise InvalidSettings(counts.problems)
        return counts

    def rehearse(self) -> None:
        self._tried(self._take_gradient, "train")

    def _tried(self, action: Callable[[nn.Module], Result], verb: str) -> Result:
        """What `action` gives for a new network. Raises InvalidSettings."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            with self._blamed("cannot be built"), _within_memory():
                net = self._build(None)
            size = "×".join(map(str, (self.shape.channels, *self.input_size)))
            with self._blamed(f"does not {verb} on images of {size}"):
                return action(net)

    def _count(self, net: nn.Module) -> Counts:
        counts, logits = count(net, self._images(1))
        self._require_logits(logits, 1)
        return counts

    def _take_gradient(self, net: nn.Module) -> None:
        self._require_logits(logits := net.train()(self._images(2)), 2)
        if not logits.requires_grad:
            raise InputError("no gradient reaches any parameter")
        logits.sum().backward()

    def _images(self, batch: int) -> Tensor:
        return torch.randn(batch, self.shape.channels, *self.input_size)

    def _require_logits(self, output: Any, batch: int) -> None:
        wanted = [batch, self.shape.classes]
        if not isinstance(output, Tensor):
            raise InputError(f"it returns {type(output).__name__}, and not one tensor of logits")
        if list(output.shape) != wanted:
            hint = "; take `num_classes`, or set the classes under `model.args`" * (output.shape[:-1] == (batch,))
            raise InputError(f"it returns the shape {list(output.shape)}, and not [batch, classes], {wanted}{hint}")

    @contextmanager
    def _blamed(self, what: str) -> Iterator[None]:
        """Reports any exception as a problem of the study's `model.timm` or `model.factory`."""
        try:
            yield
        except Exception as error:
            raise InvalidSettings([(f"model.{self.family}", f"{self.name} {what}: {cause_of(error)}")]) from error

    def identity(self) -> Any:
        return {self.family: self.name, "args": self.args, **self.from_data}

    def _description(self, title: str, shown: Collection[str]) -> Description:
        parts = [
            f"{name}={f'{value:.3g}' if isinstance(value, float) else value}".lower()
            for name, value in self.args.items()
            if name in shown
        ]
        parts += [f"{max(self.input_size)}px"] * (self.input_size != self.shape.image_size)
        return Description("-".join([title, *parts]), {"model": title}, [])


@contextmanager
def _within_memory() -> Iterator[None]:
    """Stops a build that is too large. A layer registers its weights before it fills them, which takes the memory."""
    memory, total = total_bytes(), 0

    def add(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if not nn.parameter.is_lazy(parameter) and not parameter.is_meta:
            total += parameter.nbytes
        if 2 * total > memory:
            raise InputError(f"its weights take over half of this machine's {memory / 1e9:,.1f} GB of memory")

    with nn.modules.module.register_module_parameter_registration_hook(add):
        yield


@lru_cache(maxsize=65_536)
def _counts_or_fault(model: Outside, revision: int) -> Counts | InvalidSettings:
    """`revision` is only part of the cache's key."""
    try:
        return model._tried(model._count, "run")
    except InvalidSettings as error:
        return InvalidSettings(error.problems)  # without its traceback, which holds the network
