"""The `model` section."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from ablate.errors import suggest
from ablate.registry import ACTS, BLOCKS, DOWNSAMPLES, MLPS, NORMS, SHIFTS, STEMS, declared_options, normalise
from ablate.study.data import ImageSize
from ablate.study.presets import PRESETS, preset_of
from ablate.study.problems import validated
from ablate.study.values import (
    Arguments,
    Normalise,
    Reference,
    Section,
    Share,
    as_tuple,
    is_scalar,
    of_type,
    one_or_list,
    real,
    registered,
    unless_off,
    whole,
    word,
)

WINDOWED = "windowed"
# The key that selects a family, with the keys that it brings. Those that are not here or shared are the backbone's.
FAMILY_KEYS = {
    "timm": ("timm", "pretrained", "keep_head", "args"),
    "factory": ("factory", "pretrained", "output", "args"),
}
SHARED_KEYS = ("weights", "ema", "normalise", "input_size", "roles")
PER_STAGE = ("block", "shift", "heads", "head_dim", "window_size", "mlp_ratio", "norm", "act", "mlp")
MAX_STAGES = 8
MAX_DEPTH = 256
MAX_WIDTH = 8192


def per_stage(kind: Any) -> Any:
    return of_type(one_or_list(kind, MAX_STAGES))


def _option_value(value: Any) -> Any:
    """A list becomes a tuple, as options are part of a cache key."""
    if isinstance(value, list | tuple):
        return tuple(map(_option_value, value))
    if is_scalar(value):
        return value
    raise ValueError(f"an option is a finite number, a word or a list, not {value!r}")


def _timm_name(name: str) -> str:
    if not (match := re.fullmatch(r"(?:(?:hf[-_]hub:)?timm/)?([\w.-]+)", name.strip())):
        raise ValueError(f"expected a name from timm.list_models(), not {name!r}; a file goes under `weights`")
    return match[1]


def family_of(section: Mapping[str, Any]) -> str:
    return next((family for family in FAMILY_KEYS if unless_off(section.get(family))), WINDOWED)


def takes(family: str, key: str) -> bool:
    """Whether a key of `model` means anything to a family."""
    if family != WINDOWED:
        return key in SHARED_KEYS or key in FAMILY_KEYS[family]
    return not any(key in keys for keys in FAMILY_KEYS.values())


class ModelSpec(Section):
    timm: Annotated[Annotated[str, AfterValidator(_timm_name)] | None, BeforeValidator(unless_off)] = None
    """A timm model, such as `resnet18`, in place of the built-in windowed (Swin-style) backbone."""
    factory: Annotated[Reference | None, BeforeValidator(unless_off)] = None
    """Your own class or function, as `file.py:name` or `package.module:name`, in place of the windowed backbone."""
    args: Arguments = Field({})
    """Keyword arguments for `timm` or `factory`. Under `space`, name one as `model.args.NAME`. A mapping's keys
    arrive as text."""
    pretrained: bool = False
    """With `timm`: start from its published weights. With `factory`: it loads its own, so the recipe is for
    fine-tuning."""
    keep_head: bool | Literal["auto"] = "auto"
    """With `pretrained`: keep the published head if it has as many classes as the data. `auto` keeps it only if the
    classes' names show that they are ImageNet's, in its order."""
    output: Annotated[str, of_type(word("auto", "logits"))] = "auto"
    """With `factory`: `auto` turns the probabilities of a final softmax or sigmoid back into logits. `logits` takes
    the model's scores as they are."""
    roles: Annotated[str, of_type(word("traced", "declared"))] = "traced"
    """How the head and the position tables are found in code that is not ablate's: `traced`, by running it, or
    `declared`, from the order of its layers and its `no_weight_decay()`."""
    input_size: ImageSize | None = None
    """The resolution that the model sees: it resizes its input to this. By default `data.image_size`."""
    normalise: Normalise = "auto"
    """The mean and standard deviation that normalise the input: `data` (the training split's), `imagenet`, or
    `{mean: [...], std: [...]}`. `auto` uses those of the pretrained weights if they are known, and otherwise `data`."""
    preset: Annotated[str, of_type(word(*PRESETS))] | None = None
    """A published architecture, such as `swin_tiny`; `ablate list` shows them all. Any other key overrides it."""
    block: Annotated[str | tuple[str, ...], per_stage(registered(BLOCKS))] = "attention"
    """The token mixer: `attention`, `spatial_mlp`, `conv`, `pooling`, `identity` or a plugin's. One value, or one per
    stage."""
    shift: Annotated[str | tuple[str, ...], per_stage(registered(SHIFTS))] = "mask"
    """How windows are shifted: `pad`, `mask`, `cyclic`, `none` or a plugin's. One value, or one per stage."""
    patch_size: Annotated[int, of_type(whole(1, 256))] = 4
    """The side of a patch in pixels."""
    embed_dim: Annotated[int, of_type(whole(1, MAX_WIDTH))] = 24
    """The width of the first stage. It doubles at each later one, up to 8,192."""
    widths: Annotated[tuple[int, ...], per_stage(whole(1, MAX_WIDTH)), AfterValidator(as_tuple)] | None = None
    """The width of each stage, in place of `embed_dim`."""
    depths: Annotated[tuple[int, ...], per_stage(whole(1, MAX_DEPTH)), AfterValidator(as_tuple)] = (2, 2)
    """The number of blocks in each stage: up to 8 stages of up to 256."""
    heads: Annotated[int | tuple[int, ...], per_stage(whole(1, MAX_WIDTH))] | None = None
    """The number of heads. One value, or one per stage. By default 2 in the first stage, doubling at each later one."""
    head_dim: Annotated[int | tuple[int, ...], per_stage(whole(1, MAX_WIDTH))] | None = None
    """Channels per head, in place of `heads`. One value, or one per stage."""
    window_size: Annotated[Any, per_stage(word("global", otherwise=whole(1, 4096)))] = 4
    """The side of a window, or of `conv`'s kernel, in tokens, or `global`. One value, or one per stage."""
    mlp_ratio: Annotated[float | tuple[float, ...], per_stage(real(gt=0, le=64))] = 4.0
    """The MLP's hidden width divided by the block's width. One value, or one per stage."""
    mlp: Annotated[str | tuple[str, ...], per_stage(registered(MLPS))] = "plain"
    """`plain`, `swiglu`, `glu` (gated by `act`), `none` or a plugin's. One value, or one per stage."""
    norm: Annotated[str | tuple[str, ...], per_stage(registered(NORMS))] = "layer"
    """`layer`, `rms`, `batch` or a plugin's, also in the stem, downsampling and head. One value, or one per stage."""
    act: Annotated[str | tuple[str, ...], per_stage(registered(ACTS))] = "gelu"
    """One of timm's activations, such as `relu` or `silu`, or a plugin's. One value, or one per stage."""
    layer_scale: Annotated[Annotated[float, of_type(real(gt=0))] | None, BeforeValidator(unless_off)] = None
    """Multiply each branch of a block by a learned factor per channel, initialised to this value."""
    stem: Annotated[str, of_type(registered(STEMS))] = "patch"
    """`patch`, `conv` (overlapping convolutions of the same total stride) or a plugin's."""
    downsample: Annotated[str, of_type(registered(DOWNSAMPLES))] = "merge"
    """Between stages: `merge` (Swin's), `conv` (ConvNeXt's), `pool` or a plugin's."""
    position: Annotated[str, of_type(word("relative", "absolute", "both", "none"))] = "relative"
    """`relative` (a bias in attention), `absolute` (an embedding added to the patches), `both` or `none`."""
    pool: Annotated[str, of_type(word("avg", "token"))] = "avg"
    """`avg`, the mean of all tokens, or `token`, a class token (one stage of global attention only)."""
    embed_norm: bool | None = None
    """A norm after the patch embedding. By default on, but off with `pool: token`, as in ViT."""
    norm_eps: Annotated[float, of_type(real(gt=0, lt=1))] | None = None
    """The norms' epsilon. By default 1e-5, but 1e-6 with `pool: token`, as in ViT."""
    drop_path: Share = 0.0
    """Stochastic depth in the last block. It rises from 0 in the first."""
    init: Annotated[str, of_type(word("scaled", "published", "conv_default"))] = "scaled"
    """The weight initialisation. `scaled` suits any width, and `published` is the official one. `conv_default` is
    Swin's for every model, with PyTorch's `Conv1d` initialisation for the spatial MLP."""
    weights: str | None = Field(None, min_length=1)
    """Start from a file of weights, or a timm model on the Hugging Face hub (`timm/NAME`), with a new head."""
    ema: bool = True
    """Use the EMA (moving average) weights if the file has them. This key cannot vary within a study."""
    options: dict[str, Annotated[Any, AfterValidator(_option_value)]] = Field({})
    """The settings that plugins declare. Under `space`, name one as `model.options.NAME`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, section: Any) -> Any:
        if not isinstance(section, dict) or family_of(section) != WINDOWED:
            return section
        preset = preset_of(section)
        first_heads = preset.pop("first_heads", 2)
        if (widths := section.get("widths")) and isinstance(widths, list | tuple | int):
            preset["embed_dim"] = widths if isinstance(widths, int) else widths[0]
        section = preset | section
        if section.get("heads") is None and section.get("head_dim") is None:
            depths = section.get("depths", cls.model_fields["depths"].default)
            stages = len(depths) if isinstance(depths, list | tuple) else 1
            section["heads"] = tuple(first_heads * 2**stage for stage in range(max(1, min(stages, MAX_STAGES))))
        token = normalise(str(section.get("pool"))) == "token"
        for key, default in (("embed_norm", not token), ("norm_eps", 1e-6 if token else 1e-5)):
            if section.get(key) is None:
                section[key] = default
        return section

    @field_validator("*")
    @classmethod
    def _of_its_family(cls, value: Any, info: ValidationInfo) -> Any:
        key, known = str(info.field_name), info.data
        if key == "factory" and value and known.get("timm"):
            raise ValueError("give `timm` or `factory`, not both")
        if not value or not FAMILY_KEYS.keys() <= known.keys() or takes(family := family_of(known), key):
            return value
        if owners := [f"`model.{owner}`" for owner, keys in FAMILY_KEYS.items() if key in keys]:
            hint = "; give a file as `weights`" if key == "pretrained" else ""
            raise ValueError(f"needs {' or '.join(owners)}{hint}")
        raise ValueError(f"is a key of the windowed backbone; a {family} model takes its settings under `model.args`")

    @model_serializer(mode="wrap")
    def _own_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        family = self.family
        return {key: value for key, value in dump(self).items() if takes(family, key)}

    @property
    def family(self) -> str:
        return family_of(vars(self))

    @field_validator("options")
    @classmethod
    def _declared(cls, options: dict[str, Any]) -> dict[str, Any]:
        declared = declared_options()
        for name in options:
            if name not in declared:
                raise ValueError(f"no plugin declares the option {name!r}; {suggest(name, sorted(declared))}")
        return options


def recorded_model(section: Mapping[str, Any]) -> ModelSpec:
    """A stored `model` section, less any option that its plugin has dropped since. Raises InvalidSettings."""
    options = {name: value for name, value in section.get("options", {}).items() if name in declared_options()}
    return validated(ModelSpec, dict(section) | {"options": options}, "model")
