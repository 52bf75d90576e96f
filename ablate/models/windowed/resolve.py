"""From a `model` section to an architecture: broadcast to stages, clamp windows, drop what changes nothing."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil
from typing import Any

from pydantic import ValidationError

from ablate.errors import InvalidSettings
from ablate.models.windowed.specs import Architecture, BlockSpec, Options, Size, Stage
from ablate.registry import BLOCKS, SHIFTS
from ablate.study.data import DataSpec
from ablate.study.model import MAX_WIDTH, ModelSpec
from ablate.study.problems import explain

PER_STAGE = ("block", "shift", "heads", "head_dim", "window_size", "mlp_ratio")
MAX_WINDOW_TOKENS = 4096
MAX_MAP_TOKENS = 512 * 512


def architecture_of(
    section: Mapping[str, Any], image_size: int | tuple[int, ...], channels: int, classes: int
) -> Architecture:
    """Validate and resolve a section that comes from Python and not from a study file."""
    try:
        size = DataSpec(image_size=image_size).size
    except ValidationError as error:
        raise InvalidSettings(explain(error, DataSpec)) from None
    try:
        model = ModelSpec.model_validate(dict(section) if isinstance(section, Mapping) else section)
    except ValidationError as error:
        raise InvalidSettings(explain(error, ModelSpec, "model")) from None
    if wrong := [name for name, count in (("channels", channels), ("classes", classes)) if count < 1]:
        raise InvalidSettings([(name, "must be at least 1") for name in wrong])
    return resolve(model, size, channels, classes)


def resolve(model: ModelSpec, image_size: Size, channels: int, classes: int) -> Architecture:
    if problems := _section_problems(model, image_size):
        raise InvalidSettings(problems)
    map_size = ceil(image_size[0] / model.patch_size), ceil(image_size[1] / model.patch_size)
    stages = []
    for index in range(len(model.depths)):
        stages.append(_stage(model, index, map_size, problems))
        map_size = ceil(map_size[0] / 2), ceil(map_size[1] / 2)
    first = stages[0].spec
    if first.class_token and (len(stages) > 1 or first.block != "attention" or first.window != first.map_size):
        problems.append(("model.pool", "a class token needs one stage of attention with `window_size: global`"))
    if problems:
        raise InvalidSettings(problems)
    return Architecture(
        image_size=image_size,
        channels=channels,
        classes=classes,
        patch_size=model.patch_size,
        stages=tuple(stages),
        absolute_position=model.position in ("absolute", "both"),
        embed_norm=bool(model.embed_norm),
        drop_path=model.drop_path if sum(model.depths) > 1 else 0.0,
    )


def _section_problems(model: ModelSpec, image_size: Size) -> list[tuple[str, str]]:
    stages = len(model.depths)
    problems = [
        (f"model.{key}", f"{len(value)} values for {stages} stage{'s' * (stages > 1)}; give one, or one per stage")
        for key in PER_STAGE
        if isinstance(value := getattr(model, key), tuple) and len(value) != stages
    ]
    if model.heads is not None and model.head_dim is not None:
        problems.append(("model.head_dim", "give heads or head_dim, not both"))
    if (width := model.embed_dim * 2 ** (stages - 1)) > MAX_WIDTH:
        problems.append(("model.embed_dim", f"the last stage would be {width:,} wide; the limit is {MAX_WIDTH:,}"))
    if model.patch_size > min(image_size):
        problems.append(("model.patch_size", f"a patch of {model.patch_size} px does not fit in {min(image_size)} px"))
    if (tokens := image_size[0] * image_size[1] // model.patch_size**2) > MAX_MAP_TOKENS:
        problems.append(("model.patch_size", f"the map would have {tokens:,} tokens; the limit is {MAX_MAP_TOKENS:,}"))
    return problems


def _stage(model: ModelSpec, index: int, map_size: Size, problems: list[tuple[str, str]]) -> Stage:
    block, shift, heads, head_dim, window_size, mlp_ratio = (
        value[index] if isinstance(value := getattr(model, key), tuple) else value for key in PER_STAGE
    )
    ignores, depth, width = BLOCKS[block].ignores, model.depths[index], model.embed_dim * 2**index
    where = f"width {width} in stage {index + 1}"

    if "heads" in ignores:
        heads = 1
    elif head_dim is not None:
        heads = width // head_dim
        if width % head_dim:
            problems.append(("model.head_dim", f"head_dim {head_dim} does not divide {where}"))
    elif width % heads:
        problems.append(("model.heads", f"{heads} heads do not divide {where}"))

    side = 1 if "window_size" in ignores else max(map_size) if window_size == "global" else window_size
    window = min(side, map_size[0]), min(side, map_size[1])
    if (tokens := window[0] * window[1]) > MAX_WINDOW_TOKENS:
        problems.append(("model.window_size", f"a window of {tokens:,} tokens; the limit is {MAX_WINDOW_TOKENS:,}"))

    # The small term keeps a ratio such as 2.3 × 10 from rounding down to 22.
    mlp_width = width if "mlp_ratio" in ignores else int(width * mlp_ratio + 1e-9)
    if mlp_width < 1:
        problems.append(("model.mlp_ratio", f"{mlp_ratio:g} leaves the MLP no channel at {where}"))

    spec = BlockSpec(
        block=block,
        width=width,
        map_size=map_size,
        heads=heads,
        window=window,
        shift=shift,
        mlp_width=mlp_width,
        relative_position="position" not in ignores and model.position in ("relative", "both"),
        class_token=model.pool == "token",
        norm_eps=model.norm_eps or 1e-5,
    )
    if "shift" in ignores or depth == 1 or spec.offset == (0, 0):
        spec = replace(spec, shift="none")
    if declared := {**SHIFTS[spec.shift].options, **BLOCKS[block].options}:
        chosen = {name: model.options.get(name, default) for name, default in declared.items()}
        spec = replace(spec, options=Options({k: tuple(v) if isinstance(v, list) else v for k, v in chosen.items()}))
    return Stage(spec, depth)
