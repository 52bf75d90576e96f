"""timm's models as a family."""

import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models import PretrainedCfg
from torch import nn

from ablate.errors import InputError, InvalidSettings, cause_of, closest
from ablate.models.external import ExternalModel, Result
from ablate.models.family import DataShape, Description
from ablate.models.pretrained.config import PretrainedWeights, heads_of
from ablate.models.pretrained.weights import StateDict, for_input_channels, without_prefix
from ablate.study.model import ModelSpec
from ablate.study.study import OFF_HUB
from ablate.usercode.references import GIVEN

# With these, timm would read a file or the network. So would any other argument that starts with `pretrained`.
LOADING = ("pretrained", "checkpoint_path", "cache_dir")


def _current(name: str) -> str:
    """timm still builds a model under a name that it has given up, but lists its weights only under the new one."""
    architecture, _, tag = name.partition(".")
    if not (renamed := timm.models.get_deprecated_models().get(architecture)):
        return name
    return f"{renamed.partition('.')[0]}.{tag}" if tag else renamed


def name_problem(name: str) -> str | None:
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        close = closest(architecture, timm.list_models())
        return f"timm has no model {architecture!r}; " + (
            f"did you mean {close}?" if close else "see timm.list_models()"
        )
    try:
        _config(name)
    except RuntimeError:
        architecture = _current(name).partition(".")[0]
        return f"timm has no weights {name!r}; it has: {', '.join(timm.list_pretrained(f'{architecture}.*')) or 'none'}"
    return None


def _config(name: str) -> PretrainedCfg:
    return timm.get_pretrained_cfg(_current(name)) or PretrainedCfg()


def _has_head_for(name: str, classes: int) -> bool:
    return _config(name).num_classes == classes and not _config(name).label_offset


def _listed(layers: Any) -> list[str]:
    return [layers] if isinstance(layers, str) else list(layers or ())


@dataclass(frozen=True)
class Timm(ExternalModel):
    pretrained: bool
    drops_head: bool  # though the published one has as many classes
    family = "timm"

    @classmethod
    def resolve(cls, model: ModelSpec, shape: DataShape) -> Self:
        assert model.timm
        problems = [("model.timm", problem)] if (problem := name_problem(model.timm)) else []
        for name in model.args:
            if name in GIVEN:
                problems.append((f"model.args.{name}", "follows from the data and from `model.input_size`"))
            elif name.startswith(LOADING):
                problems.append((f"model.args.{name}", "weights are given as `model.pretrained` or `model.weights`"))
        if problems:
            raise InvalidSettings(problems)
        architecture = model.timm.partition(".")[0]
        name = architecture if _config(model.timm).tag == _config(architecture).tag else model.timm
        arguments = json.dumps({key: value for key, value in model.args.items() if value is not None}, sort_keys=True)
        drops_head = model.pretrained and not model.keep_head and _has_head_for(name, shape.classes)
        return cls(name, arguments, shape, shape.seen_by(model), model.roles == "traced", model.pretrained, drops_head)

    @property
    def entry_points(self) -> tuple[Callable[..., Any], ...]:
        """Of a model that a plugin has registered with timm."""
        builder = timm.model_entrypoint(self.name.partition(".")[0])
        return () if builder.__module__.startswith("timm.") else (builder,)

    def _create(self) -> nn.Module:
        sized: dict[str, Any] = {} if _config(self.name).fixed_input_size else {"img_size": None}  # timm drops a None
        return timm.create_model(_current(self.name), **self.from_data | sized | self.args)

    def _tried(self, action: Callable[[nn.Module], Result], verb: str, weights: bool = True) -> Result:
        """From shapes alone where that works, as some of timm's models take many gigabytes."""
        with suppress(InvalidSettings), torch.device("meta"):
            return super()._tried(action, verb)
        return super()._tried(action, verb, weights)

    def published_weights(self) -> str | None:
        if not self.pretrained:
            return None
        config = _config(self.name)
        if config.url and not config.hf_hub_id:
            return OFF_HUB + _current(self.name)
        if not config.hf_hub_id or config.hf_hub_filename:
            advice = "choose another tag, or give a file as `weights`"
            raise InvalidSettings([("model.pretrained", f"the hub has no timm weights for {self.name}; {advice}")])
        return config.hf_hub_id if config.hf_hub_id.startswith("timm/") else f"hf-hub:{config.hf_hub_id}"

    def _adapted(self, net: nn.Module, state: StateDict) -> StateDict:
        """As timm's own loading, which is not used because it lets tensors go missing once the head is new."""
        config, state = _config(self.name), without_prefix(net, state)
        homes = (timm.models.model_entrypoint(_current(self.name)).__module__, type(net).__module__)
        filters = [getattr(sys.modules[home], "checkpoint_filter_fn", None) for home in homes]
        if adapt := next(filter(None, filters), None):  # it resizes position tables
            try:
                state = adapt(state, net)
            except Exception as error:
                raise InputError(f"the weights do not fit {self.name}: {cause_of(error)}") from error
        return for_input_channels(net, state, _listed(config.first_conv))

    def _new_layers(self, net: nn.Module, head: Collection[str] | None) -> Collection[str]:
        if self.pretrained and _has_head_for(self.name, self.shape.classes) and not self.drops_head:
            return ()
        return head or _listed(_config(self.name).classifier)

    def fits_published_head(self, classes: Sequence[str]) -> bool | None:
        if not self.pretrained or not _has_head_for(self.name, self.shape.classes):
            return None
        if not (subset := infer_imagenet_subset({"num_classes": self.shape.classes})):
            return False
        labels = ImageNetInfo(subset)
        return list(classes) in (labels.label_names(), labels.label_descriptions())

    def require_fit(self, weights: PretrainedWeights) -> None:
        with torch.random.fork_rng(devices=[]):
            weights.require_heads(heads_of(self._build(weights.state)))

    def describe(self) -> Description:
        title = self.name.partition(".")[0]
        return self._description(f"{title}-pretrained" if self.pretrained else title, self.args)

    def identity(self) -> Any:
        return super().identity() | {"pretrained": self.pretrained} | ({"head": "new"} if self.drops_head else {})

    def portable(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return super().portable(settings) | {"pretrained": False}
