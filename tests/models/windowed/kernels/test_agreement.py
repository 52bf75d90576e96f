"""Each kernel against its plain form in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import ablate
from ablate.models.windowed.block import build_block
from ablate.models.windowed.kernels.fusing import Branch, LayerNorm, add_and_norm, linear_and_act
from ablate.models.windowed.specs import BlockSpec
from tests.models.windowed.kernels.comparing import (
    DEVICE,
    DTYPES,
    MARKS,
    OPERATIONS,
    assert_agrees,
    both_mixers,
    call,
    every_dtype,
    randomised,
)

pytestmark = MARKS


def scrambled(tokens, spec):
    """A plugin's shift, with padding anywhere and regions of any number."""
    generator = torch.Generator().manual_seed(0)
    moved = tokens.flatten()[torch.randperm(tokens.numel(), generator=generator)].view_as(tokens)
    return moved, torch.randint(-1, 1, tokens.shape, generator=generator)


def spec_of(size, side, heads, head_size, shift="none", relative=True, class_token=False):
    window = size if class_token else (min(side, size[0]), min(side, size[1]))
    shapes = {"width": heads * head_size, "map_size": size, "heads": heads, "window": window, "mlp_width": 1}
    return BlockSpec(block="identity", shift=shift, relative_position=relative, class_token=class_token, **shapes)


specs = st.builds(
    spec_of,
    size=st.tuples(st.integers(1, 7), st.integers(1, 5)),
    side=st.integers(3, 6),
    heads=st.integers(1, 2),
    head_size=st.sampled_from([1, 3, 8, 12, 20, 32, 41]),
    shift=st.sampled_from(["pad", "mask", "cyclic", "none", "scrambled"]),
    relative=st.booleans(),
)


@both_mixers
@settings(max_examples=10)
@given(dtype=st.sampled_from(DTYPES), spec=specs, batch=st.integers(1, 3))
@example(dtype=DTYPES[0], spec=spec_of((8, 9), 8, 1, 41, "mask"), batch=1)
@example(dtype=DTYPES[1], spec=spec_of((4, 3), 3, 1, 72, "pad"), batch=1)
@example(dtype=DTYPES[-1], spec=spec_of((3, 5), 3, 2, 4, "scrambled", relative=False), batch=3)
@example(dtype=DTYPES[0], spec=spec_of((2, 1), 1, 1, 2), batch=1)
def test_a_mixer_equals_its_plain_form(block, dtype, spec, batch):
    ablate.register_shift("scrambled")(scrambled)
    mixer = randomised(build_block(replace(spec, block=block)).mixer, std=spec.width**-0.5)
    x = torch.randn(batch, *spec.input_shape, device=DEVICE)
    assert_agrees(call, call, mixer, [x], dtype, **{OPERATIONS[block]: 1})


@pytest.mark.parametrize(("size", "kernels"), [((7, 9), {"window_attention": 1}), ((8, 8), {})])
def test_a_class_token_is_one_of_the_64_that_a_window_may_have(size, kernels):
    spec = replace(spec_of(size, 0, 2, 4, class_token=True), block="attention")
    mixer = randomised(build_block(spec).mixer)
    assert_agrees(call, call, mixer, [torch.randn(2, *spec.input_shape, device=DEVICE)], torch.float32, **kernels)


@every_dtype
@settings(max_examples=8)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 40), st.sampled_from([7, 8, 12, 33, 96, 130])),
    added=st.sampled_from(["", "branch", "branch bias", "branch kept", "branch bias kept"]),
    half_stream=st.booleans(),
)
@example(shape=(2, 2, 3072), added="branch bias kept", half_stream=False)
def test_the_add_and_norm_equal_their_plain_form(dtype, shape, added, half_stream):
    norm = randomised(LayerNorm(shape[-1], eps=1e-2))
    inputs = [torch.randn(shape, device=DEVICE).add(1).to(dtype if half_stream else torch.float32)]
    inputs += [torch.randn(shape, device=DEVICE).to(dtype)] if "branch" in added else []
    inputs += [torch.randn(shape[-1], device=DEVICE).to(dtype)] if "bias" in added else []
    kept = torch.arange(1, shape[0] + 1, device=DEVICE).view(-1, 1, 1) % 2

    def fused(norm, x, values=None, bias=None):
        branch = Branch(values, kept.to(x), bias, 1.25) if "kept" in added else Branch(values, bias=bias)
        total, y = add_and_norm(x, branch if added else None, norm, for_product=True)
        assert (total.dtype, y.dtype) == (x.dtype, dtype)
        return total, y

    def plain(norm, x, values=0, bias=0):
        total = x + (values + bias) * (kept * 1.25 if "kept" in added else 1)
        return total, F.layer_norm(total, shape[-1:], norm.weight, norm.bias, 1e-2)

    assert_agrees(fused, plain, norm, inputs, dtype, add_and_norm=1)


def test_a_norm_of_half_precision_can_give_float32_as_it_does_under_a_gpus_autocast():
    from ablate.models.windowed.kernels import layer_norm

    def fused(norm, x):
        return layer_norm.add_and_norm(x, None, None, None, norm.weight, norm.bias, 1.0, norm.eps, torch.float32)[1]

    x = torch.randn(2, 5, 24, device=DEVICE).half()
    assert_agrees(fused, call, randomised(LayerNorm(24)), [x], torch.float16, add_and_norm=1)


@every_dtype
@settings(max_examples=5)
@given(batch=st.integers(1, 3), tokens=st.integers(1, 50), width=st.sampled_from([1, 7, 12, 64, 72, 130]))
def test_gelu_with_its_bias_equals_its_plain_form(dtype, batch, tokens, width):
    layers = randomised(nn.Sequential(nn.Linear(4, width), nn.GELU()), std=0.7)
    x = torch.randn(batch, tokens, 4, device=DEVICE)
    assert_agrees(lambda layers, x: linear_and_act(x, *layers), call, layers, [x], dtype, biased_gelu=1)
