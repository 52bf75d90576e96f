"""What the core knows of a model. A family of models is a subclass of `Architecture`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from ablate.study.model import ModelSpec
from ablate.study.values import Size

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class DataShape:
    image_size: Size
    channels: int
    classes: int


@dataclass(frozen=True)
class Counts:
    flops: int  # multiply-accumulates for one image
    params: int
    activations: int = field(default=0, repr=False, compare=False)  # values per image kept for the backward pass

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.flops + other.flops, self.params + other.params, self.activations + other.activations)

    def __mul__(self, times: int) -> "Counts":
        return Counts(self.flops * times, self.params * times, self.activations * times)


@dataclass(frozen=True)
class Description:
    """A model for people. The core shows these and does not look inside."""

    label: str
    traits: dict[str, str]  # what kind of model it is, the most telling first
    stages: list[dict[str, Any]]  # the rows of a table


class Architecture(ABC):
    """A resolved model: frozen and hashable, and equal to another only if both build the same network.

    Resolving and describing load no torch, so that a bad study file is refused at once.
    """

    shape: DataShape
    resizable: str | None = None  # the dotted key that `ablation.match` changes

    @classmethod
    @abstractmethod
    def resolve(cls, model: ModelSpec, shape: DataShape) -> Self:
        """Raises InvalidSettings."""

    @abstractmethod
    def build(self, pretrained: "dict[str, Tensor] | None" = None) -> "nn.Module":
        """Images [B, channels, H, W] to logits. Raises InputError if a checkpoint's tensors do not fit."""

    @abstractmethod
    def count(self) -> Counts:
        """Raises InvalidSettings if the model does not run."""

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def identity(self) -> Any:
        """What decides the network, as JSON. It must stay the same in every later release."""

    @property
    @abstractmethod
    def uses_outside_code(self) -> bool:
        """Whether code that is not ablate's, and so may change under a run, has a part in the network."""

    def function(self) -> "Architecture":
        """The same for models that differ only in how they get one result."""
        return self

    def settings(self, model: ModelSpec) -> dict[str, Any]:
        """The `model` section to record."""
        return model.model_dump(mode="json")

    def portable(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Recorded settings without what the trained network does not need."""
        return dict(settings) | {"weights": None}
