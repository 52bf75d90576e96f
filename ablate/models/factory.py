"""A user's own class or function as a family of models."""

import json
import warnings
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter
from math import isclose
from typing import Any, Self

import torch
from torch import nn

from ablate.errors import InvalidSettings, suggest
from ablate.models.counting import count
from ablate.models.external import ExternalModel
from ablate.models.family import Counts, DataShape, Description
from ablate.models.pretrained.weights import StateDict, for_input_channels, without_prefix
from ablate.models.probing.outputs import class_scores
from ablate.models.probing.randomness import generator_states
from ablate.registry import REFERENCES, Entry
from ablate.study.model import ModelSpec
from ablate.usercode.references import GIVEN, default_arguments, parameters_of

BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
# Below both of these, a real pass is as quick as one on the meta device.
MANY_PARAMS, MANY_FLOPS = 2_000_000, 200_000_000
ACTIVATIONS_TOLERANCE = 0.2  # the two devices save slightly different tensors

_countable_from_shapes: dict[tuple[Any, ...], bool] = {}  # by `Factory._kind`


@dataclass(frozen=True)
class Factory(ExternalModel):
    reference: str = field(compare=False)  # as the study spells it
    call: Any
    output: str
    family = "factory"

    @classmethod
    def resolve(cls, model: ModelSpec, shape: DataShape) -> Self:
        if not model.factory or model.factory not in REFERENCES:
            raise InvalidSettings([("model.factory", f"{model.factory} is not loaded. Was it defined in a notebook?")])
        entry, defaults = REFERENCES[model.factory], default_arguments(model.factory)
        if problems := _argument_problems(entry, model):
            raise InvalidSettings(problems)
        # With the defaults written out, the model stays what it was if the code's defaults change.
        args = defaults | {name: value for name, value in model.args.items() if not _is_default(name, value, defaults)}
        arguments = json.dumps(args, sort_keys=True)
        name, traced = ":".join(entry.origin or ()), model.roles == "traced"
        return cls(name, arguments, shape, shape.seen_by(model), traced, model.factory, entry.factory, model.output)

    @property
    def converts_probabilities(self) -> bool:
        return self.output == "auto"

    @property
    def entry_points(self) -> tuple[Any, ...]:
        return (self.call,)

    def _non_default_args(self) -> dict[str, Any]:
        defaults = default_arguments(self.reference)
        return {name: value for name, value in self.args.items() if not _is_default(name, value, defaults)}

    def _create(self) -> nn.Module:
        parameters, args = parameters_of(self.call), self._non_default_args()
        for name, value in args.items():  # YAML has no tuples
            if isinstance(value, list) and name in parameters and isinstance(parameters[name].default, tuple):
                args[name] = tuple(value)
        args = {name: value for name, value in self.from_data.items() if name in parameters} | args
        if getattr(self.call, "__module__", "") == "torchvision.models.vision_transformer":
            args.setdefault("image_size", self.from_data["img_size"])
        if "num_classes" not in args and any(each.kind == Parameter.VAR_KEYWORD for each in parameters.values()):
            before = torch.get_rng_state()
            try:  # torchvision's builders, and their many copies, pass it on
                return self.call(**args, num_classes=self.shape.classes)
            except Exception:  # some assert that none is left over. Any other fault comes again.
                torch.set_rng_state(before)
        return self.call(**args)

    def _count(self) -> Counts:
        """From shapes alone, once a large network of its kind has given the same counts both ways."""
        if _countable_from_shapes.get(kind := self._kind()) and (counts := self._count_from_shapes()):
            return counts
        counts = super()._count()
        if kind not in _countable_from_shapes and (counts.params > MANY_PARAMS or counts.flops > MANY_FLOPS):
            _countable_from_shapes[kind] = _agree(counts, self._count_from_shapes())
        return counts

    def _kind(self) -> tuple[Any, ...]:
        """The same for networks that differ only in numbers. A word, a switch or a zero may choose other layers."""
        return self.call, REFERENCES.revision, self.input_size, repr(_without_numbers(self.args))

    def _count_from_shapes(self) -> Counts | None:
        """None wherever the real network must speak: it needs values, draws random numbers or is at fault."""

        def counted(net: nn.Module) -> Counts | None:
            if not all(parameter.is_meta for parameter in net.parameters()):  # the factory reuses layers
                return None
            images, before = self._images(1).to("meta"), generator_states()
            counts, output = count(net, images)
            class_scores(output, 1, self.shape.classes)
            return None if counts.may_draw or generator_states() != before else counts

        # A factory that loads its own weights would be warned that they go nowhere.
        with suppress(InvalidSettings), warnings.catch_warnings(action="ignore"):
            return self._tried(counted, "run", weights=False)
        return None

    def _adapted(self, net: nn.Module, state: StateDict) -> StateDict:
        first = [name for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d)][:1]
        return for_input_channels(net, without_prefix(net, state), first)

    def _new_layers(self, net: nn.Module, head: Collection[str] | None) -> Collection[str]:
        layers = {name: layer for name, layer in net.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        return head or [name for name, layer in layers.items() if len(layer.weight) == self.shape.classes][-1:]

    def own_normalisation(self) -> dict[str, list[float]] | None:
        return self._once(Factory._stated_normalisation)

    def _stated_normalisation(self) -> dict[str, list[float]] | None:
        def stated(net: nn.Module) -> dict[str, list[float]] | None:
            for layer in net.modules():  # a timm model may be wrapped
                if (
                    isinstance(config := getattr(layer, "pretrained_cfg", None), dict)
                    and {"mean", "std"} <= config.keys()
                ):
                    return {part: list(map(float, config[part])) for part in ("mean", "std")}
            return None

        return self._tried(stated, "run")

    def describe(self) -> Description:
        return self._description(self.name.rpartition(":")[2].rpartition(".")[2], self._non_default_args())

    def settings(self, model: ModelSpec) -> dict[str, Any]:
        return super().settings(model) | {"args": self.args}


def _without_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_numbers, value))
    return bool(value) if isinstance(value, int | float) else value


def _agree(real: Counts, other: Counts | None) -> bool:
    if other is None or (real.flops, real.params, real.uncounted) != (other.flops, other.params, other.uncounted):
        return False
    return isclose(real.activations, other.activations, rel_tol=ACTIVATIONS_TOLERANCE)


def _is_default(name: str, value: Any, defaults: dict[str, Any]) -> bool:
    return name in defaults and value == defaults[name] and isinstance(value, bool) == isinstance(defaults[name], bool)


def _argument_problems(entry: Entry, model: ModelSpec) -> list[tuple[str, str]]:
    parameters = parameters_of(entry.factory).values()
    named = {parameter.name: parameter for parameter in parameters if parameter.kind in BY_NAME}
    is_open = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters)
    unknown = [
        (f"model.args.{name}", f"{model.factory} takes no such argument; {suggest(name, named)}")
        for name in model.args
        if name not in named and not is_open
    ]
    return unknown or [
        ("model.factory", f"{model.factory} needs `{name}`; give it under `model.args`")
        for name, parameter in named.items()
        if parameter.default is Parameter.empty and name not in (*model.args, *GIVEN)
    ]
