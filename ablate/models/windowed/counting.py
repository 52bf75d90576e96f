"""What a backbone costs, by counting each distinct part once.

Counts are cached by spec. Settings that cannot change a built-in part's count are first reset, so that more models hit
the cache. A plugin may read any setting, so its part is counted whole, and `plugins` ties the entry to its code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from math import ceil, prod

import torch
from torch import Tensor, nn

from ablate.errors import InvalidSettings, cause_of
from ablate.models.counting import count
from ablate.models.family import Counts
from ablate.models.probing.randomness import randomness_in_eval
from ablate.models.windowed.backbone import Head, PatchEmbedding
from ablate.models.windowed.block import build_block
from ablate.models.windowed.layers import build_act, build_norm
from ablate.models.windowed.specs import BackboneSpec, BlockSpec, Options, Stage
from ablate.models.windowed.windows import lay_out
from ablate.registry import BLOCKS, DOWNSAMPLES, KINDS, MLPS, STEMS, Entry

# Past this, a part is counted from shapes alone. That is slower for a small one, and a plugin may need real values.
LARGE = 50_000_000


def _run(
    build: Callable[[], nn.Module], shape: tuple[int, ...], large: bool, is_ours: bool = True
) -> tuple[Counts, Tensor]:
    device = "meta" if large else "cpu"
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        with torch.device(device):
            module = build()
        cost, output = count(module.to(device), inputs := torch.randn(1, *shape, device=device))
        return cost if is_ours else replace(cost, random_in_eval=randomness_in_eval(module, inputs)), output


def _is_large(spec: BlockSpec) -> bool:
    return prod(spec.input_shape) * (spec.width + spec.mlp_width + spec.window_tokens) > LARGE or spec.width > 1024


@lru_cache(maxsize=65_536)
def _count_without_mixer(spec: BlockSpec) -> Counts:
    return _run(lambda: build_block(spec), spec.input_shape, _is_large(spec))[0]


@lru_cache(maxsize=65_536)
def _count_mixer(spec: BlockSpec) -> Counts:
    return _run(lambda: build_block(spec).get_submodule("mixer"), spec.input_shape, _is_large(spec))[0]


@lru_cache(maxsize=65_536)
def _number_of_windows(geometry: BlockSpec) -> int:
    return len(lay_out(geometry).slots)


def _count_built_in_block(spec: BlockSpec) -> Counts:
    """A built-in block is its MLP plus one window's mixer many times. Far fewer of those are distinct than blocks."""
    outline = _outline(spec)
    rest = _count_without_mixer(replace(outline, mlp_width=spec.mlp_width, mlp=spec.mlp, layer_scale=spec.layer_scale))
    bare = replace(spec, shift="none", mlp_width=1, norm="layer", act="gelu", mlp="none", layer_scale=None, stage=0)
    if BLOCKS[spec.block].slides:
        return rest + _count_mixer(bare)
    windows = _number_of_windows(replace(outline, width=1, window=spec.window, shift=spec.shift))
    mixer = _count_mixer(replace(bare, map_size=spec.window))
    return rest + replace(mixer * windows, params=mixer.params)


@contextmanager
def _blamed(kind: str, name: str) -> Iterator[None]:
    """Reports any exception as a problem of the study's `model.<kind>`."""
    try:
        yield
    except InvalidSettings:
        raise
    except Exception as error:
        raise InvalidSettings([(f"model.{kind}", f"the {kind} {name!r} does not run: {cause_of(error)}")]) from error


def _count_checked(build: Callable[[], nn.Module], shape: tuple[int, ...], result: tuple[int, ...]) -> Counts:
    """A plugin's part is run on real values, and must give the shape `result`."""
    cost, output = _run(build, shape, large=False, is_ours=False)
    if output.shape[1:] != result:
        raise ValueError(f"it turned the shape {[1, *shape]} into {list(output.shape)}, and not {[1, *result]}")
    return cost


def _plugin_key(parts: list[Entry]) -> tuple[object, ...]:
    """What a cache's key needs beside the spec: nothing, unless a part is a plugin's."""
    return () if all(part.built_in for part in parts) else (*parts, BLOCKS.revision)


@lru_cache(maxsize=65_536)
def _count_block(spec: BlockSpec, *plugins: object) -> Counts:
    if not plugins:
        return _count_built_in_block(spec)
    entry, shape = BLOCKS[spec.block], spec.input_shape
    beside_mixer = Counts(0, 0)
    for kind, build in (("norm", build_norm), ("act", build_act), ("mlp", MLPS[spec.mlp])):
        if not KINDS[kind][name := getattr(spec, kind)].built_in:  # alone first, so that a fault is put down to it
            with _blamed(kind, name):
                beside_mixer += _count_checked(partial(build, spec), shape, shape)
    with _blamed("block", spec.block):
        cost = _count_checked(lambda: build_block(spec), shape, shape)
        if not entry.extra_flops:
            return cost
        extra = int(entry.extra_flops(spec)) * (len(lay_out(spec).slots) if entry.is_mixer else 1)
        return replace(cost, flops=cost.flops + extra, uncounted=beside_mixer.uncounted if entry.is_mixer else ())


def count_block(spec: BlockSpec) -> Counts:
    return _count_block(spec, *_plugin_key(spec.parts))


@lru_cache(maxsize=4096)
def _count_downsample(name: str, spec: BlockSpec, width: int, *plugins: object) -> Counts:
    build = partial(DOWNSAMPLES[name], spec, width)
    if not plugins:
        return _run(build, spec.input_shape, _is_large(spec))[0]
    with _blamed("downsample", name):
        return _count_checked(build, spec.input_shape, (*(ceil(side / 2) for side in spec.map_size), width))


@lru_cache(maxsize=4096)
def _count_embedding_and_head(architecture: BackboneSpec, *plugins: object) -> Counts:
    first, last = architecture.stages[0].spec, architecture.stages[-1].spec
    channels, patch, stem = architecture.channels, architecture.patch_size, STEMS[architecture.stem]
    with _blamed("stem", architecture.stem):
        if not stem.built_in:
            padded = (channels, *(side * patch for side in first.map_size))
            _count_checked(partial(stem, first, channels, patch), padded, (*first.map_size, first.width))
        image = (channels, *architecture.image_size)
        embedding, _ = _run(lambda: PatchEmbedding(architecture), image, _is_large(first) and not plugins, not plugins)
    with _blamed("norm", last.norm):
        return embedding + _run(lambda: Head(architecture), last.input_shape, _is_large(last) and not plugins)[0]


@lru_cache(maxsize=65_536)
def _outline(spec: BlockSpec) -> BlockSpec:
    """What built-in parts between the blocks depend on, so that many models share one count of them."""
    window = spec.window if spec.class_token else (1, 1)
    plain = replace(spec, block="identity", heads=1, window=window, shift="none", mlp_width=1, mlp="plain")
    return replace(plain, relative_position=False, options=Options(), layer_scale=None, stage=0)


def count_backbone(architecture: BackboneSpec) -> Counts:
    """Raises InvalidSettings if a plugin's part does not run."""
    return _count_backbone(architecture, *_plugin_key(architecture.parts))


@lru_cache(maxsize=65_536)
def _count_backbone(architecture: BackboneSpec, *plugins: object) -> Counts:
    total = Counts(0, 0)
    for stage in architecture.stages:
        total += count_block(replace(stage.spec, shift="none")) * ((stage.depth + 1) // 2)
        total += count_block(stage.spec) * (stage.depth // 2)
    specs = [stage.spec if plugins else _outline(stage.spec) for stage in architecture.stages]
    for spec, following in pairwise(specs):
        total += _count_downsample(architecture.downsample, spec, following.width, *plugins)
    ends = replace(architecture, stages=(Stage(specs[0], 1), Stage(specs[-1], 1)), drop_path=0.0)
    return total + _count_embedding_and_head(ends, *plugins)
