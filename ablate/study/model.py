"""The `model` section."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator, model_validator

from ablate.errors import suggest
from ablate.registry import BLOCKS, SHIFTS, declared_options, normalise
from ablate.study.presets import PRESETS, preset_of
from ablate.study.problems import validated
from ablate.study.values import Section, Share, of_type, one_or_list, real, registered, whole, word

PER_STAGE = ("block", "shift", "heads", "head_dim", "window_size", "mlp_ratio")
MAX_STAGES = 8
MAX_DEPTH = 256
MAX_WIDTH = 8192


def per_stage(kind: Any) -> Any:
    return of_type(one_or_list(kind, MAX_STAGES))


def _as_tuple(value: Any) -> Any:
    return value if isinstance(value, tuple) else (value,)


def _option_value(value: Any) -> Any:
    """A list becomes a tuple, as options are part of a cache key."""
    if isinstance(value, list | tuple):
        return tuple(map(_option_value, value))
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(f"an option is a finite number, a word or a list, not {value!r}")


class ModelSpec(Section):
    preset: Annotated[str, of_type(word(*PRESETS))] | None = None
    """A published network. Any other key overrides it."""
    block: Annotated[str | tuple[str, ...], per_stage(registered(BLOCKS))] = "attention"
    """`attention`, `spatial_mlp`, `pooling`, `identity` or a plugin's. One value, or one per stage."""
    shift: Annotated[str | tuple[str, ...], per_stage(registered(SHIFTS))] = "mask"
    """`pad`, `mask`, `cyclic`, `none` or a plugin's. One value, or one per stage."""
    patch_size: Annotated[int, of_type(whole(1, 256))] = 4
    """The side of a patch in pixels."""
    embed_dim: Annotated[int, of_type(whole(1, MAX_WIDTH))] = 24
    """The width of the first stage. It doubles at each later one, up to 8,192."""
    depths: Annotated[tuple[int, ...], per_stage(whole(1, MAX_DEPTH)), AfterValidator(_as_tuple)] = (2, 2)
    """The blocks in each stage: up to 8 stages of up to 256."""
    heads: Annotated[int | tuple[int, ...], per_stage(whole(1, MAX_WIDTH))] | None = None
    """One value, or one per stage. By default 2 in the first stage, doubling at each later one."""
    head_dim: Annotated[int | tuple[int, ...], per_stage(whole(1, MAX_WIDTH))] | None = None
    """Channels per head, in place of `heads`."""
    window_size: Annotated[Any, per_stage(word("global", otherwise=whole(1, 4096)))] = 4
    """The side of a window in tokens, or `global`. One value, or one per stage."""
    mlp_ratio: Annotated[float | tuple[float, ...], per_stage(real(gt=0, le=64))] = 4.0
    """The MLP's hidden width over the block's. One value, or one per stage."""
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
    """The starting weights. `scaled` suits any width. `published` is the official start, and `conv_default` is that
    with PyTorch's `Conv1d` start for the spatial MLP."""
    weights: str | None = Field(None, min_length=1)
    """Start from a checkpoint file, or a timm model on the Hugging Face hub (`timm/NAME`), with a new head."""
    options: dict[str, Annotated[Any, AfterValidator(_option_value)]] = Field({})
    """The settings that plugins declare. Under `space`, name one as `model.options.NAME`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        preset = preset_of(section)
        first_heads = preset.pop("first_heads", 2)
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
    options = {name: value for name, value in section["options"].items() if name in declared_options()}
    return validated(ModelSpec, dict(section) | {"options": options}, "model")
