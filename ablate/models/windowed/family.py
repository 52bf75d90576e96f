"""The windowed backbone as a family of models."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

from ablate.errors import InvalidSettings
from ablate.models.family import Architecture, Counts, DataShape, Description
from ablate.models.windowed.resolve import resolve_backbone
from ablate.models.windowed.specs import BackboneSpec, BlockSpec, Stage
from ablate.registry import BLOCKS, MLPS, SHIFTS
from ablate.study.model import ModelSpec
from ablate.study.presets import preset_of
from ablate.study.values import Size

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ablate.models.pretrained.config import PretrainedWeights
    from ablate.models.probing.roles import Roles

# Any other field of a spec joins an identity only where it leaves its default, which is what was built without it.
ALWAYS_IN_IDENTITY = {
    *("image_size", "channels", "classes", "patch_size", "stages", "absolute_position", "embed_norm", "drop_path"),
    *("spec", "depth", "block", "width", "map_size", "heads", "window", "shift", "mlp_width", "relative_position"),
    *("class_token", "norm_eps", "options"),
}
SHOWN_IF_CHANGED = ("norm", "act", "mlp", "layer_scale")  # a description leaves them out at their defaults


@dataclass(frozen=True)
class Windowed(Architecture):
    backbone: BackboneSpec
    shape: DataShape
    input_size: Size
    traced: bool = False  # see `model.roles`; our own parts declare theirs

    @classmethod
    def resolve(cls, model: ModelSpec, shape: DataShape) -> Self:
        plain = cls(resolve_backbone(model, shape), shape, shape.seen_by(model))
        return replace(plain, traced=True) if model.roles == "traced" and plain.uses_outside_code else plain

    def build(self, pretrained: "dict[str, Tensor] | None" = None) -> "nn.Module":
        from ablate.models.probing.roles import ATTRIBUTE

        net = super().build(pretrained)
        if self.traced:
            setattr(net, ATTRIBUTE, _traced_roles(self, BLOCKS.revision, *self.backbone.parts))
        return net

    def _build(self, pretrained: "dict[str, Tensor] | None") -> "nn.Module":
        from ablate.models.windowed.backbone import Backbone
        from ablate.models.windowed.initialisation import initialise
        from ablate.models.windowed.pretrained import adapt

        net = Backbone(self.backbone)
        initialise(net)
        if pretrained:
            state = adapt(net, pretrained)
            if not net.head.fc.weight.is_meta:
                net.load_state_dict(state)
        return net

    def require_fit(self, weights: "PretrainedWeights") -> None:
        import torch

        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            self._build(weights.state)
        weights.require_heads(self.backbone.attention_heads)

    def require_stated(self, section: Mapping[str, Any], weights: "PretrainedWeights") -> None:
        """Only a table of relative positions has a shape that tells the number of heads."""
        specs, heads = [stage.spec for stage in self.backbone.stages], self.backbone.attention_heads
        from_preset = preset_of(section).get("embed_dim") == specs[0].width
        if from_preset or section.get("heads") or section.get("head_dim") or weights.heads:
            return
        if any(spec.block == "attention" and not spec.relative_position for spec in specs):
            why = f"neither the tensors of {weights.source} nor a config say how many heads it was trained with"
            default = heads[0] if len(heads) == 1 else [spec.heads for spec in specs]
            raise InvalidSettings([("model.heads", f"{why}. Set it; add `heads: {default}` if the default is right")])

    def resizable(self, model: ModelSpec) -> str:
        return "model.widths" if model.widths else "model.embed_dim"

    def count(self) -> Counts:
        from ablate.models.windowed.counting import count_backbone

        return count_backbone(self.backbone)

    def describe(self) -> Description:
        specs = [stage.spec for stage in self.backbone.stages]
        chosen = [kind for kind in SHOWN_IF_CHANGED if any(getattr(s, kind) != getattr(BlockSpec, kind) for s in specs)]
        stages = [_summary(s) | {kind: getattr(s.spec, kind) for kind in chosen} for s in self.backbone.stages]
        blocks = dict.fromkeys(stage["block"] for stage in stages)
        # A stage whose map fits in one window never shifts, and should not make the model look like a hybrid.
        shifts = dict.fromkeys(stage["shift"] for stage in stages if stage["shift"] != "none")
        parts = ["+".join(blocks), "+".join(shifts), f"c{stages[0]['width']}"]
        parts += [f"d{'.'.join(str(stage['depth']) for stage in stages)}"]
        if stages[0]["window"]:
            parts.append(f"w{max(stages[0]['window'])}")
        parts += dict.fromkeys(str(stage[kind]) for stage in stages for kind in chosen)
        if self.backbone.stem != "patch":
            parts.append(f"{self.backbone.stem}stem")
        if self.backbone.downsample != "merge":
            parts.append(f"{self.backbone.downsample}down")
        if self.input_size != self.shape.image_size:
            parts.append(f"{max(self.input_size)}px")
        traits = {"block": " + ".join(sorted(blocks)), "shift": " + ".join(sorted(shifts)) or "none"}
        return Description("-".join(filter(None, parts)), traits, stages)

    def identity(self) -> Any:
        return _identity_of(self.backbone) | ({"traced": True} if self.traced else {})

    @property
    def uses_outside_code(self) -> bool:
        return not all(part.built_in for part in self.backbone.parts)

    @property
    def entry_points(self) -> tuple[Callable[..., Any], ...]:
        parts = dict.fromkeys(self.backbone.parts)
        return tuple(part.factory for part in parts if callable(part.factory) and not part.built_in)

    def function(self) -> "Windowed":
        stages = tuple(map(_with_canonical_shift, self.backbone.stages))
        return replace(self, backbone=replace(self.backbone, stages=stages))

    def settings(self, model: ModelSpec) -> dict[str, Any]:
        """With the plugins' defaults written out, so that the record still says what was built if they change."""
        used = {item for stage in self.backbone.stages for item in stage.spec.options.items()}
        names = [name for name, _ in used]
        options = {name: value for name, value in used if names.count(name) == 1} | model.options
        return super().settings(model.model_copy(update={"options": dict(sorted(options.items()))}))

    def portable(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A plugin that only other trials use must not be needed to load this one."""
        specs = [stage.spec for stage in self.backbone.stages]
        options = {name: value for name, value in settings["options"].items() if any(name in s.options for s in specs)}
        portable = super().portable(settings) | {"options": options, "downsample": self.backbone.downsample}
        for kind in ("act", "mlp"):
            names = [getattr(spec, kind) for spec in specs]
            portable[kind] = names[0] if len(set(names)) == 1 else names
        if all(spec.shift == "none" for spec in specs):
            portable["shift"] = "none"
        return portable


@lru_cache(maxsize=4096)
def _traced_roles(model: Windowed, *code: object) -> "Roles | None":
    """A plugin's part may hold a position table too. `code` is only part of the cache's key."""
    import torch

    from ablate.models.probing.outputs import inspect_network
    from ablate.models.probing.randomness import seeded_apart

    # A model that does not run can still be built; `count` refuses it.
    with suppress(Exception), seeded_apart(), torch.inference_mode(False), torch.enable_grad():
        images = torch.randn(2, model.shape.channels, *model.input_size)
        return inspect_network(model._build(None), images, model.shape.classes).roles
    return None


def _identity_of(value: Any) -> Any:
    """A spec as JSON. A block's `stage` is left out, as its place among the stages says it."""
    if is_dataclass(value):
        values = ((f, getattr(value, f.name)) for f in fields(value) if f.name != "stage")
        return {f.name: _identity_of(part) for f, part in values if f.name in ALWAYS_IN_IDENTITY or part != f.default}
    if isinstance(value, tuple):
        return list(map(_identity_of, value))
    return dict(value) if isinstance(value, Mapping) else value


def _with_canonical_shift(stage: Stage) -> Stage:
    """`pad` becomes `mask`. A mixer must heed `allowed`, but a plugin's whole block may read the shift itself."""
    equivalent, block = SHIFTS[stage.spec.shift].same_function_as, BLOCKS[stage.spec.block]
    if equivalent and (block.built_in or block.is_mixer):
        return replace(stage, spec=replace(stage.spec, shift=equivalent))
    return stage


def _summary(stage: Stage) -> dict[str, Any]:
    """A setting that the stage's block ignores is None."""
    spec, ignores = stage.spec, {*BLOCKS[stage.spec.block].ignores, *MLPS[stage.spec.mlp].ignores}
    return {
        "block": spec.block,
        "depth": stage.depth,
        "width": spec.width,
        "map_size": list(spec.map_size),
        "heads": None if "heads" in ignores else spec.heads,
        "window": None if "window_size" in ignores else list(spec.window),
        "shift": spec.shift,
        "mlp_ratio": None if "mlp_ratio" in ignores else spec.mlp_width / spec.width,
    }
