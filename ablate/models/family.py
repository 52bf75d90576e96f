"""What the core knows of a model. A family of models is a subclass of `Architecture`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from ablate.study.data import as_size
from ablate.study.model import ModelSpec
from ablate.study.values import Size

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ablate.models.pretrained.config import PretrainedWeights

SCORING_VALUES = 250_000_000  # in all of a batch's activations, of which few are alive at once without gradients
MOST_SCORED = 4096  # images


@dataclass(frozen=True)
class DataShape:
    image_size: Size
    channels: int
    classes: int

    def seen_by(self, model: ModelSpec) -> Size:
        return as_size(model.input_size) if model.input_size else self.image_size


@dataclass(frozen=True)
class Counts:
    flops: int  # multiply-accumulates for one image
    params: int
    activations: int = field(default=0, repr=False, compare=False)  # values per image kept for the backward pass
    uncounted: tuple[str, ...] = field(default=(), compare=False)  # heavy operations that `flops` leaves out
    batch_norm: bool = field(default=False, repr=False, compare=False)  # so a batch cannot be trained in parts
    frozen: int = field(default=0, repr=False, compare=False)  # of `params`, those that are not trained
    may_draw: bool = field(default=False, repr=False, compare=False)  # it calls one of torch's random operations
    random_in_eval: str | None = field(default=None, repr=False, compare=False)  # the fault, in words

    @property
    def gpu_scoring_batch(self) -> int:
        """Scoring is eager, so on a GPU it should take few passes."""
        return min(SCORING_VALUES // max(self.activations, 1), MOST_SCORED)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            flops=self.flops + other.flops,
            params=self.params + other.params,
            activations=self.activations + other.activations,
            uncounted=tuple(dict.fromkeys(self.uncounted + other.uncounted)),
            batch_norm=self.batch_norm or other.batch_norm,
            frozen=self.frozen + other.frozen,
            may_draw=self.may_draw or other.may_draw,
            random_in_eval=self.random_in_eval or other.random_in_eval,
        )

    def __mul__(self, times: int) -> "Counts":
        sizes = {name: getattr(self, name) * times for name in ("flops", "params", "activations", "frozen")}
        return replace(self, **sizes)


@dataclass(frozen=True)
class Description:
    """A model for people. The core shows these and does not look inside."""

    label: str
    traits: dict[str, str]  # what kind of model it is, the most telling first
    stages: list[dict[str, Any]]  # the rows of a table


class Architecture(ABC):
    """A resolved model: frozen and hashable, and equal to another only if both build the same network.

    Resolving and describing the windowed backbone load no torch, so that a bad study file is refused at once.
    """

    shape: DataShape
    input_size: Size  # what the network resizes the data's images to

    @classmethod
    @abstractmethod
    def resolve(cls, model: ModelSpec, shape: DataShape) -> Self:
        """Raises InvalidSettings."""

    def build(self, pretrained: "dict[str, Tensor] | None" = None) -> "nn.Module":
        """Images [B, channels, H, W] to logits. Raises InputError if the pretrained tensors do not fit."""
        from torch import nn

        from ablate.models.resizing import Resize

        net = self._build(pretrained)
        if self.input_size != self.shape.image_size:
            nn.Module.register_forward_pre_hook(net, Resize(self.input_size))  # a scripted module's own method refuses
        return net

    @abstractmethod
    def _build(self, pretrained: "dict[str, Tensor] | None") -> "nn.Module":
        """The network for images of `input_size`."""

    @abstractmethod
    def require_fit(self, weights: "PretrainedWeights") -> None:
        """Raises InputError if the tensors or their config contradict the model."""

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

    @property
    def entry_points(self) -> tuple[Callable[..., Any], ...]:
        """The classes and functions, not ablate's, that are called to build it."""
        return ()

    def dry_run(self) -> Iterable[str]:
        """What the user should know of how the model is trained. It costs several times what counting does.

        Raises InvalidSettings if the model runs and would not train.
        """
        return ()

    def require_stated(self, section: Mapping[str, Any], weights: "PretrainedWeights") -> None:  # noqa: B027
        """Raises InvalidSettings if only a default says what the weights compute. `section` is as it was given."""

    def fits_published_head(self, classes: Sequence[str]) -> bool | None:
        """Whether the head of `model.pretrained` is for these classes in this order. None if it cannot be kept."""
        return None

    def resizable(self, model: ModelSpec) -> str | None:
        """The dotted key that `ablation.match` changes, unless the study names one."""
        return None

    def published_weights(self) -> str | None:
        """The weights that `model.pretrained` stands for, if it is set. Raises InvalidSettings if there are none."""
        return None

    def own_normalisation(self) -> dict[str, list[float]] | None:
        """The `mean` and `std` that the built network states for the weights that it has loaded itself."""
        return None

    def function(self) -> "Architecture":
        """The same for models that differ only in how they get one result."""
        return self

    def settings(self, model: ModelSpec) -> dict[str, Any]:
        """The `model` section to record."""
        return model.model_dump(mode="json")

    def portable(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Recorded settings without what the trained network does not need."""
        return dict(settings) | {"weights": None}
