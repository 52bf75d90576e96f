"""From a `model` section to a backbone: broadcast to stages, clamp windows, drop what changes nothing."""

from dataclasses import replace
from math import ceil
from typing import Any

from pydantic import ValidationError

from ablate.errors import InvalidSettings
from ablate.formatting import counted
from ablate.models.family import DataShape
from ablate.models.windowed.specs import BackboneSpec, BlockSpec, Options, Size, Stage
from ablate.registry import ACTS, BLOCKS, DOWNSAMPLES, MLPS, STEMS
from ablate.study.data import DataSpec
from ablate.study.model import MAX_WIDTH, PER_STAGE, WINDOWED, ModelSpec, family_of
from ablate.study.problems import Problems
from ablate.study.reading import ALTERNATIVES, value_at

MAX_WINDOW_TOKENS = 4096
MAX_MAP_TOKENS = 512 * 512


def resolve_backbone(model: ModelSpec, shape: DataShape) -> BackboneSpec:
    image_size = shape.seen_by(model)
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
    backbone = BackboneSpec(
        image_size=image_size,
        channels=shape.channels,
        classes=shape.classes,
        patch_size=model.patch_size,
        stages=tuple(stages),
        absolute_position=model.position in ("absolute", "both"),
        embed_norm=bool(model.embed_norm),
        drop_path=model.drop_path if sum(model.depths) > 1 else 0.0,
        init=model.init,
        stem=model.stem,
        downsample=model.downsample if len(stages) > 1 else "merge",
    )
    if model.init == "published" and not backbone.is_vit and all(s.spec.block != "spatial_mlp" for s in stages):
        return replace(backbone, init="conv_default")  # the same weights here, so the same identity
    return backbone


def _section_problems(model: ModelSpec, image_size: Size) -> list[tuple[str, str]]:
    stages = len(model.depths)
    problems = [
        (f"model.{key}", f"{len(value)} values for {counted(stages, 'stage')}; give one, or one per stage")
        for key in PER_STAGE
        if isinstance(value := getattr(model, key), tuple) and len(value) != stages
    ]
    if model.heads is not None and model.head_dim is not None:
        problems.append(("model.head_dim", "give heads or head_dim, not both"))
    if model.widths and len(model.widths) != stages:
        problems.append(("model.widths", f"{len(model.widths)} widths, and `depths` has {stages}; give one per stage"))
    elif model.widths and model.widths[0] != model.embed_dim:
        problems.append(("model.widths", "give embed_dim or widths, not both"))
    if not model.widths and (width := model.embed_dim * 2 ** (stages - 1)) > MAX_WIDTH:
        problems.append(("model.embed_dim", f"the last stage would be {width:,} wide; the limit is {MAX_WIDTH:,}"))
    if model.patch_size > min(image_size):
        problems.append(("model.patch_size", f"a patch of {model.patch_size} px does not fit in {min(image_size)} px"))
    if (tokens := image_size[0] * image_size[1] // model.patch_size**2) > MAX_MAP_TOKENS:
        problems.append(("model.patch_size", f"the map would have {tokens:,} tokens; the limit is {MAX_MAP_TOKENS:,}"))
    return problems


def _stage(model: ModelSpec, index: int, map_size: Size, problems: list[tuple[str, str]]) -> Stage:
    """Appends to `problems`. A setting that the stage ignores gets a fixed value, so that equal networks are equal."""
    block, shift, heads, head_dim, window_size, mlp_ratio, norm, act, mlp = (
        value[index] if isinstance(value := getattr(model, key), tuple) else value for key in PER_STAGE
    )
    depth, width = model.depths[index], model.widths[index] if model.widths else model.embed_dim * 2**index
    mlp = "plain" if "mlp" in BLOCKS[block].ignores else mlp
    ignores = {*BLOCKS[block].ignores, *MLPS[mlp].ignores}
    # The stem takes its norm and activation from the first stage, and a downsampling from the stage before it.
    around = [STEMS[model.stem]] if index == 0 else []
    if index + 1 < len(model.depths):
        around.append(DOWNSAMPLES[model.downsample])
    plugins = [] if BLOCKS[block].built_in else [BLOCKS[block]]
    if "act" in ignores and all("act" in part.ignores for part in [*around, *plugins]):
        act = "gelu"
    where = f"width {width} in stage {index + 1}"

    if "heads" in ignores:
        heads = 1
    elif head_dim is not None:
        heads = width // head_dim
        if width % head_dim:
            problems.append(("model.head_dim", f"head_dim {head_dim} does not divide {where}"))
    elif width % heads:
        problems.append(("model.heads", f"{heads} heads do not divide {where}"))

    widest = [2 * side - 1 if BLOCKS[block].slides else side for side in map_size]  # that reaches every token
    if "window_size" in ignores:
        window_size = 1
    elif window_size == "global":
        window_size = max(widest)
    window = min(window_size, widest[0]), min(window_size, widest[1])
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
        norm=norm,
        act=ACTS[act].same_function_as or act,
        mlp=mlp,
        layer_scale=None if "layer_scale" in ignores else model.layer_scale,
        stage=index,
    )
    if "shift" in ignores or depth == 1 or spec.offset == (0, 0):
        spec = replace(spec, shift="none")
    if declared := {name: value for part in (*around, *spec.parts) for name, value in part.options.items()}:
        chosen = {name: _frozen(model.options.get(name, default)) for name, default in declared.items()}
        spec = replace(spec, options=Options(chosen))
    return Stage(spec, depth)


def _frozen(value: Any) -> Any:
    """Lists become tuples at any depth, as a spec is hashed."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def backbone_problems(content: dict[str, Any], varied: set[str], found: Problems) -> Problems:
    """What is wrong with a study's backbone, apart from keys that its space varies or that `found` already names."""
    section = content.get("model", {})
    if not isinstance(section, dict) or family_of(section) != WINDOWED:
        return []
    section = {key: value for key, value in section.items() if key in ModelSpec.model_fields}
    unsettled = varied | {key for key, _ in found if key.startswith("model.")}
    unsettled |= {key.removeprefix("space.") for key, _ in found}
    unsettled |= {other for key, other in ALTERNATIVES.items() if key in unsettled}
    shaping = ("preset", "block", "depths", "embed_dim", "patch_size", "pool", "mlp", "input_size", "timm", "factory")
    if unsettled & {f"model.{key}" for key in shaping}:
        return []
    try:
        model = ModelSpec.model_validate({k: v for k, v in section.items() if f"model.{k}" not in unsettled})
        resolve_backbone(model, DataShape(DataSpec(image_size=value_at(content, "data.image_size") or 32).size, 3, 2))
    except ValidationError:
        return []
    except InvalidSettings as error:
        unsettled |= {"model.pool"} if "model.window_size" in unsettled else set()
        return [(key, message) for key, message in error.problems if key not in unsettled]
    return []
