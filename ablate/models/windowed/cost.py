"""What a backbone costs, by counting each distinct part once."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import prod

import torch
from torch import Tensor, nn

from ablate.errors import InputError
from ablate.models.counting import count
from ablate.models.family import Counts
from ablate.models.windowed.backbone import Head, PatchEmbedding, PatchMerging
from ablate.models.windowed.block import build_block
from ablate.models.windowed.specs import BackboneSpec, BlockSpec, Options, Stage
from ablate.models.windowed.windows import lay_out
from ablate.registry import BLOCKS, SHIFTS

# Past this, a part is counted from shapes alone. That is slower for a small one, and a plugin may need real values.
LARGE = 50_000_000


def _run(build: Callable[[], nn.Module], shape: tuple[int, ...], large: bool) -> tuple[Counts, Tensor]:
    device = "meta" if large else "cpu"
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        with torch.device(device):
            module = build()
        return count(module.to(device), torch.randn(1, *shape, device=device))


def _large(spec: BlockSpec) -> bool:
    return prod(spec.input_shape) * (spec.width + spec.mlp_width + spec.window_tokens) > LARGE or spec.width > 1024


@lru_cache(maxsize=65_536)
def _without_mixer(spec: BlockSpec) -> Counts:
    return _run(lambda: build_block(spec), spec.input_shape, _large(spec))[0]


@lru_cache(maxsize=65_536)
def _mixer(spec: BlockSpec) -> Counts:
    return _run(lambda: build_block(spec).get_submodule("mixer"), spec.input_shape, _large(spec))[0]


@lru_cache(maxsize=65_536)
def _windows(geometry: BlockSpec) -> int:
    return len(lay_out(geometry).slots)


def _in_parts(spec: BlockSpec) -> Counts:
    """A built-in block is its MLP plus one window's mixer many times. Far fewer of those are distinct than blocks."""
    outline = _outline(spec)
    windows = _windows(replace(outline, width=1, window=spec.window, shift=spec.shift))
    mixer = _mixer(replace(spec, map_size=spec.window, shift="none", mlp_width=1))
    return _without_mixer(replace(outline, mlp_width=spec.mlp_width)) + replace(mixer * windows, params=mixer.params)


@lru_cache(maxsize=65_536)
def _block(spec: BlockSpec, *code: object) -> Counts:
    """`code` is only part of the cache's key."""
    entry = BLOCKS[spec.block]
    if entry.built_in and SHIFTS[spec.shift].built_in:
        return _in_parts(spec)
    try:
        cost, output = _run(lambda: build_block(spec), spec.input_shape, large=False)
        if output.shape[1:] != spec.input_shape:
            raise ValueError(f"it turned the shape {[1, *spec.input_shape]} into {list(output.shape)}")
        if not entry.extra_flops:
            return cost
        return cost + Counts(int(entry.extra_flops(spec)) * (len(lay_out(spec).slots) if entry.is_mixer else 1), 0)
    except Exception as error:
        raise InputError(f"the block {spec.block!r} does not run: {type(error).__name__}: {error}") from error


def count_block(spec: BlockSpec) -> Counts:
    return _block(spec, BLOCKS[spec.block], SHIFTS[spec.shift], BLOCKS.revision)


@lru_cache(maxsize=4096)
def _merging(spec: BlockSpec) -> Counts:
    return _run(lambda: PatchMerging(spec), spec.input_shape, _large(spec))[0]


@lru_cache(maxsize=4096)
def _ends(architecture: BackboneSpec) -> Counts:
    first, last = architecture.stages[0].spec, architecture.stages[-1].spec
    image = (architecture.channels, *architecture.image_size)
    embedding, _ = _run(lambda: PatchEmbedding(architecture), image, _large(first))
    return embedding + _run(lambda: Head(architecture), last.input_shape, _large(last))[0]


@lru_cache(maxsize=65_536)
def _outline(spec: BlockSpec) -> BlockSpec:
    """What the parts between the blocks depend on, so that many models share one count of them."""
    window = spec.window if spec.class_token else (1, 1)
    plain = replace(spec, block="identity", heads=1, window=window, shift="none", mlp_width=1)
    return replace(plain, relative_position=False, options=Options())


def count_backbone(architecture: BackboneSpec) -> Counts:
    stages = architecture.stages
    outlines = [_outline(stage.spec) for stage in stages]
    total = _ends(replace(architecture, stages=(Stage(outlines[0], 1), Stage(outlines[-1], 1)), drop_path=0.0))
    for stage in stages:
        total += count_block(replace(stage.spec, shift="none")) * ((stage.depth + 1) // 2)
        total += count_block(stage.spec) * (stage.depth // 2)
    return sum(map(_merging, outlines[:-1]), total)
