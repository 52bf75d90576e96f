"""What timm's models and users' own have in common: a callable and its arguments, known only by running it."""

import json
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from ablate.errors import InputError, InvalidSettings, cause_of
from ablate.memory import total_bytes
from ablate.models.counting import count
from ablate.models.family import Architecture, Counts, DataShape, Description
from ablate.models.pretrained.config import PretrainedWeights
from ablate.models.pretrained.weights import StateDict, require_match, with_own_layers
from ablate.models.probing.outputs import Inspection, class_scores, inspect_network
from ablate.models.probing.randomness import generator_states, randomness_in_eval, seeded_apart
from ablate.models.probing.roles import ATTRIBUTE
from ablate.registry import REFERENCES
from ablate.study.values import Size

Result = TypeVar("Result")
_INSPECTED_WEIGHTS = WeakIdKeyDictionary()  # those that outlive their network, as the user's code keeps them


@dataclass(frozen=True)
class ExternalModel(Architecture):
    """A model whose code is not ours. Subclasses say how to create it, and how to fit pretrained weights to it."""

    name: str  # the same however the study spells it
    arguments: str  # as JSON, so that the model can be hashed
    shape: DataShape
    input_size: Size
    traced: bool  # see `model.roles`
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

    @property
    def converts_probabilities(self) -> bool:
        return False

    @abstractmethod
    def _create(self) -> nn.Module: ...

    @abstractmethod
    def _adapted(self, net: nn.Module, state: StateDict) -> StateDict:
        """Pretrained tensors, as far as they can be fitted to `net`."""

    @abstractmethod
    def _new_layers(self, net: nn.Module, head: Collection[str] | None) -> Collection[str]:
        """Those that take no pretrained weights. `head` is the traced one, if there is one."""

    def _plain(self) -> nn.Module:
        """The network as its own code makes it."""
        if not isinstance(net := self._create(), nn.Module):
            raise InputError(f"it returns {type(net).__name__}, and not a torch.nn.Module")
        if any(map(nn.parameter.is_lazy, net.state_dict().values())):
            with torch.no_grad():
                net.eval()(self._images(1))
            net.train()
        return net

    def _build(self, pretrained: StateDict | None) -> nn.Module:
        inspection, head = _result_or_fault(ExternalModel._inspect, self, REFERENCES.revision), None
        # Once a model has passed inspection, a fault here is the machine's, such as a lack of memory.
        with nullcontext() if isinstance(inspection, Inspection) else self._blamed("cannot be built"):
            net = self._plain()
        if isinstance(inspection, Inspection):  # a model that does not run can still be built; `dry_run` refuses it
            inspection.attach(net, self.converts_probabilities)
            if self.traced:
                setattr(net, ATTRIBUTE, inspection.roles)
                head = inspection.roles.head
        if pretrained:
            state = with_own_layers(net, self._adapted(net, dict(pretrained)), self._new_layers(net, head))
            require_match(net, state)
            net.load_state_dict(state)
        return net

    def require_fit(self, weights: PretrainedWeights) -> None:
        with torch.random.fork_rng(devices=[]):
            self._build(weights.state)

    def count(self) -> Counts:
        return self._once(type(self)._count)

    def dry_run(self) -> Iterable[str]:
        inspection = self._once(ExternalModel._inspect)

        def probe(net: nn.Module) -> str | None:
            if kept := next((name for name, weight in net.named_parameters() if weight in _INSPECTED_WEIGHTS), None):
                return f"every network of {self.name} has the same {kept}, so trials would share it; make it anew"
            fault = self._randomness(net)
            self._take_gradient(net, inspection)
            return fault

        if fault := self._tried(probe, "train"):
            raise InvalidSettings([(f"model.{self.family}", fault)])
        return [f"{self.name} {remark}" for remark in inspection.remarks(self.converts_probabilities)]

    def _once(self, method: Callable[[Any], Result]) -> Result:
        """Its result or its fault is kept for every equal model, until a user's code changes."""
        if isinstance(result := _result_or_fault(method, self, REFERENCES.revision), InvalidSettings):
            raise InvalidSettings(result.problems)
        return result

    def _tried(self, action: Callable[[nn.Module], Result], verb: str, weights: bool = True) -> Result:
        """What `action` gives for a new network, since a pass may change one. Raises InvalidSettings."""
        with seeded_apart(), torch.inference_mode(False), torch.enable_grad():
            with self._blamed("cannot be built"), _within_memory(), nullcontext() if weights else _without_weights():
                net = self._plain()
            size = "×".join(map(str, (self.shape.channels, *self.input_size)))
            with self._blamed(f"does not {verb} on images of {size}"):
                try:
                    return action(net)
                except TypeError:
                    if net.eval() is None:
                        raise InputError("its train() or eval() returns None; end it with `return self`") from None
                    raise

    def _inspect(self) -> Inspection:
        def inspect(net: nn.Module) -> Inspection:
            _INSPECTED_WEIGHTS.update(dict.fromkeys(net.parameters()))
            return inspect_network(net, self._images(2), self.shape.classes)

        return self._tried(inspect, "run")

    def _count(self) -> Counts:
        return self._tried(self._count_network, "run")

    def _count_network(self, net: nn.Module) -> Counts:
        """The probe for randomness costs as much again, so here it is only for a network that is seen to draw."""
        images, before = self._images(1), generator_states()
        try:
            counts, output = count(net, images)
        except RuntimeError:
            if self.shape.channels == 1 and self._takes_colour(net):
                raise InputError("it takes three channels, so set data.channels: 3") from None
            raise
        class_scores(output, 1, self.shape.classes)
        return counts if generator_states() == before else replace(counts, random_in_eval=self._randomness(net))

    def _randomness(self, net: nn.Module) -> str | None:
        if (images := self._images(1)).is_meta:
            return None
        with torch.no_grad():
            scores = class_scores(net.eval()(images.clone()), 1, self.shape.classes)
        return randomness_in_eval(net, images, scores)

    def _takes_colour(self, net: nn.Module) -> bool:
        with suppress(Exception), torch.no_grad():
            net(torch.randn(1, 3, *self.input_size))
            return True
        return False

    def _take_gradient(self, net: nn.Module, inspection: Inspection) -> None:
        class_scores(output := net.train()(self._images(2)), 2, self.shape.classes)
        logits = inspection.hook.training.logits(output, self.shape.classes)
        if not logits.requires_grad:
            raise InputError("no gradient reaches any parameter")
        logits.sum().backward()

    def _images(self, batch: int) -> Tensor:
        return torch.randn(batch, self.shape.channels, *self.input_size)

    @contextmanager
    def _blamed(self, what: str) -> Iterator[None]:
        """Reports any exception as a problem of the study's `model.timm` or `model.factory`."""
        try:
            yield
        except Exception as error:
            raise InvalidSettings([(f"model.{self.family}", f"{self.name} {what}: {cause_of(error)}")]) from error

    def identity(self) -> Any:
        later = {"traced": self.traced, "converts": self.converts_probabilities}
        return {self.family: self.name, "args": self.args, **self.from_data} | {k: v for k, v in later.items() if v}

    def _description(self, title: str, shown: Collection[str]) -> Description:
        parts = [
            f"{name}={f'{value:.3g}' if isinstance(value, float) else value}".lower()
            for name, value in self.args.items()
            if name in shown
        ]
        if self.input_size != self.shape.image_size:
            parts.append(f"{max(self.input_size)}px")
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

    with register_module_parameter_registration_hook(add):
        yield


@contextmanager
def _without_weights() -> Iterator[None]:
    """Layers that are built inside have only the shapes of their tensors, so filling those costs nothing.

    Under `torch.device("meta")`, a tensor that the user's code keeps for later networks would lose its values too.
    """
    shapes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied

    def shape_of(layer: nn.Module, name: str, tensor: Tensor | None) -> Any:
        if tensor is None or tensor.is_meta:
            return tensor
        empty = torch.empty_like(tensor, device="meta")
        if isinstance(tensor, nn.Parameter):
            empty = nn.Parameter(empty, tensor.requires_grad)
        return shapes.setdefault(tensor, empty)

    with register_module_parameter_registration_hook(shape_of), register_module_buffer_registration_hook(shape_of):
        yield


@lru_cache(maxsize=65_536)
def _result_or_fault(method: Callable[[Any], Any], model: ExternalModel, revision: int) -> Any:
    """`revision` is only part of the cache's key."""
    try:
        return method(model)
    except InvalidSettings as error:
        return InvalidSettings(error.problems)  # without its traceback, which holds the network
