"""The backbone's open parts, over random geometries, against loops, formulas and timm."""

from dataclasses import replace
from itertools import product
from math import ceil

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models.metaformer import MetaFormerBlock
from torch import nn

import ablate
from ablate.models.counting import count
from ablate.models.families import architecture_of
from ablate.models.windowed.specs import BlockSpec
from ablate.registry import ACTS, DOWNSAMPLES, STEMS
from ablate.testing import check_block
from tests.models.windowed.test_mixers import random_block, specs, with_gradients
from tests.studies import TINY

sizes = st.tuples(*[st.integers(1, 7)] * 2)


def spec_of(size, **changes):
    plain = BlockSpec(block="conv", width=3, map_size=size, heads=1, window=(1, 1), shift="none", mlp_width=5)
    return replace(plain, **changes)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        parameter.data.normal_()
    return module


def naive_norm(name, layer, x):
    if name == "rms":
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * layer.weight
    over = -1 if name == "layer" else (0, 1, 2)
    centred = x - x.mean(over, keepdim=True)
    return centred / (centred.square().mean(over, keepdim=True) + 1e-5).sqrt() * layer.weight + layer.bias


@settings(max_examples=25)
@given(size=sizes, kernel=sizes)
def test_the_conv_mixer_equals_a_loop_over_tokens(size, kernel):
    block, x = random_block(spec_of(size, window=kernel))
    mixer, expected = block.mixer, torch.zeros_like(x)
    for row, column, down, across in product(*map(range, (*size, *kernel))):
        r, c = row + down - (kernel[0] - 1) // 2, column + across - (kernel[1] - 1) // 2
        if 0 <= r < size[0] and 0 <= c < size[1]:
            expected[:, row, column] += x[:, r, c] * mixer.weight[:, 0, down, across]
    inputs = [x, *mixer.parameters()]
    torch.testing.assert_close(with_gradients(mixer(x), inputs), with_gradients(expected + mixer.bias, inputs))


@pytest.mark.parametrize("norm", ["layer", "rms", "batch"])
@settings(max_examples=20)
@given(
    spec=specs(),
    mlp=st.sampled_from(["plain", "swiglu", "glu", "none"]),
    act=st.sampled_from(["gelu", "relu", "mish"]),
    scale=st.sampled_from([None, 0.1]),
)
def test_a_block_equals_its_definition(norm, spec, mlp, act, scale):
    block, x = random_block(replace(spec, block="spatial_mlp", norm=norm, mlp=mlp, act=act, layer_scale=scale))
    expected = x + block.mixer(naive_norm(norm, block.norm1, x)) * (block.scale1.gamma if scale else 1)
    if mlp != "none":
        hidden, act = (
            block.mlp.fc1(naive_norm(norm, block.norm2, expected)),
            F.silu if mlp == "swiglu" else getattr(F, act),
        )
        hidden = act(hidden) if mlp == "plain" else act(hidden[..., :5]) * hidden[..., 5:]
        expected = expected + block.mlp.fc2(hidden) * (block.scale2.gamma if scale else 1)
    inputs = [x, *block.parameters()]
    torch.testing.assert_close(with_gradients(block(x), inputs), with_gradients(expected, inputs), atol=1e-4, rtol=1e-4)


def test_a_conv_block_with_swiglu_and_layer_scale_is_timms_metaformer_block():
    ours, x = random_block(spec_of((5, 6), window=(3, 3), mlp="swiglu", layer_scale=0.1))
    theirs = MetaFormerBlock(
        3, norm_layer=lambda width, **_: timm.layers.LayerNorm2d(width, 1e-5), layer_scale_init_value=1
    )
    theirs.token_mixer = nn.Conv2d(3, 3, 3, padding=1, groups=3)
    theirs.mlp = timm.layers.SwiGLUPacked(3, 10, use_conv=True)
    names = {"token_mixer": "mixer", "layer_scale1.scale": "scale1.gamma", "layer_scale2.scale": "scale2.gamma"}
    state = {}
    for name, tensor in theirs.state_dict().items():
        root, _, rest = name.partition(".")
        state[name] = ours.state_dict()[names.get(name, f"{names.get(root, root)}.{rest}")].view(tensor.shape)
    theirs.double().load_state_dict(state)
    torch.testing.assert_close(ours(x), theirs(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


@settings(max_examples=15)
@given(size=sizes, width=st.integers(1, 5))
def test_downsampling_equals_a_strided_convolution_and_a_mean(size, width):
    x = torch.randn(2, *size, 3, dtype=torch.float64)
    conv, pool = (randomised(DOWNSAMPLES[name](spec_of(size), width)) for name in ("conv", "pool"))
    kernel = conv.reduction.weight.view(width, 2, 2, 3).permute(0, 3, 2, 1)
    padded = F.pad(conv.norm(x).permute(0, 3, 1, 2), (0, size[1] % 2, 0, size[0] % 2))
    torch.testing.assert_close(conv(x), F.conv2d(padded, kernel, conv.reduction.bias, stride=2).permute(0, 2, 3, 1))
    rows, columns = (range(0, side, 2) for side in size)
    means = [torch.stack([x[:, r : r + 2, c : c + 2].mean((1, 2)) for c in columns], 1) for r in rows]
    torch.testing.assert_close(pool(x), pool.reduction(pool.norm(torch.stack(means, 1))))


@settings(max_examples=15)
@given(size=sizes, patch=st.integers(1, 9))
def test_the_conv_stem_gives_a_token_for_each_patch_and_skips_no_pixel(size, patch):
    stem = randomised(STEMS["conv"](spec_of(size, width=16), 1, patch))
    images = torch.randn(1, 1, size[0] * patch, size[1] * patch, dtype=torch.float64, requires_grad=True)
    assert (tokens := stem(images)).shape == (1, *size, 16)
    assert with_gradients(tokens, [images])[1].abs().min() > 0


@settings(max_examples=25)
@given(
    size=st.tuples(*[st.integers(4, 21)] * 2),
    widths=st.lists(st.sampled_from([2, 4, 6]), min_size=1, max_size=3),
    parts=st.fixed_dictionaries(
        {
            "block": st.sampled_from(["conv", "attention", "pooling"]),
            "patch_size": st.integers(1, 4),
            "window_size": st.sampled_from([1, 2, 3, 7, "global"]),
            "norm": st.sampled_from(["layer", "rms", "batch"]),
            "act": st.sampled_from(list(ACTS)),
            "mlp": st.sampled_from(["plain", "swiglu", "glu", "none"]),
            "layer_scale": st.sampled_from([None, 1e-5]),
            "init": st.sampled_from(["scaled", "published"]),
            "embed_norm": st.booleans(),
            "stem": st.sampled_from(list(STEMS)),
            "downsample": st.sampled_from(list(DOWNSAMPLES)),
            "input_size": st.sampled_from([None, 9, [4, 12]]),
        }
    ),
)
def test_any_mix_of_parts_trains_and_costs_what_the_whole_network_does(size, widths, parts):
    section = parts | {"widths": widths, "depths": [2] * len(widths), "heads": 2}
    net = ablate.build_model(section, size, 3, 7)
    net(torch.randn(2, 3, *size)).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
    whole, cost = count(net, torch.randn(1, 3, *size))[0], ablate.measure(section, size, 3, 7)
    assert (cost, cost.batch_norm, cost.uncounted) == (whole, parts["norm"] == "batch", ())


@settings(max_examples=15)
@given(side=st.integers(4, 20), kernel=st.sampled_from([1, 2, 3]), downsample=st.sampled_from(list(DOWNSAMPLES)))
def test_the_count_of_a_conv_network_equals_a_closed_formula(side, kernel, downsample):
    section = {"block": "conv", "window_size": kernel, "patch_size": 1, "widths": [4, 6], "depths": [1, 2]}
    section |= {"mlp": "swiglu", "mlp_ratio": 2, "downsample": downsample}
    first, second = side**2, ceil(side / 2) ** 2
    flops = first * (3 * 4 + kernel**2 * 4 + 3 * 4 * 8) + 2 * second * (kernel**2 * 6 + 3 * 6 * 12) + 6 * 7
    assert ablate.measure(section, side, 3, 7).flops == flops + second * (1 if downsample == "pool" else 4) * 4 * 6


def test_the_norm_and_the_activation_reach_every_part():
    net = ablate.build_model({"norm": "rms", "act": "relu", "stem": "conv", "downsample": "conv"}, 32)
    kinds = {name: type(module).__name__ for name, module in net.named_modules()}
    assert not {"LayerNorm", "GELU"} & set(kinds.values())
    assert {kinds[f"{part}.norm"] for part in ("embedding", "stages.0.merging", "head")} == {"RmsNorm"}
    assert {kinds["embedding.proj.between.0.1"], kinds["stages.1.blocks.0.mlp.act"]} == {"ReLU"}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"mlp": "none"}, {"act": "relu", "mlp_ratio": 1}),
        ({"mlp": "swiglu"}, {"act": "relu"}),
        ({"act": "silu"}, {"act": "swish"}),
        ({}, {"downsample": "pool", "input_size": 16, "widths": [8], "layer_scale": "none"}),
        ({"block": "conv", "window_size": 7}, {"window_size": "global", "heads": 1, "shift": "pad"}),
    ],
)
def test_a_setting_that_changes_nothing_is_the_same_model(one, other):
    assert (
        architecture_of(TINY | one, 16, 1, 10).identity() == architecture_of(TINY | one | other, 16, 1, 10).identity()
    )


def test_the_conv_block_passes_the_check():
    assert check_block("conv", shifts=["none"]) is None


def test_each_kind_can_be_registered_and_is_told_its_stage():
    stages = set()

    class Through(nn.Sequential):
        def forward(self, x):
            return super().forward(x).permute(0, 2, 3, 1)

    class Halve(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, ::2, ::2])

    ablate.register_norm("plain", options={"affine": True})(
        lambda spec: nn.LayerNorm(spec.width, elementwise_affine=spec.options["affine"])
    )
    ablate.register_act("softplus")(nn.Softplus)
    ablate.register_mlp("single")(
        lambda spec: stages.add(spec.stage) or nn.Sequential(nn.Linear(spec.width, spec.width), ablate.build_act(spec))
    )
    ablate.register_stem("mine")(lambda spec, channels, patch: Through(nn.Conv2d(channels, spec.width, patch, patch)))
    ablate.register_downsample("skip")(lambda spec, width: Halve(spec.width, width))
    parts = {"norm": "plain", "act": "softplus", "mlp": "single", "stem": "mine", "downsample": "skip"}
    net, cost = ablate.build_model(parts, 18, 1, 10), ablate.measure(parts, 18, 1, 10)
    assert cost == count(net, torch.randn(1, 1, 18, 18))[0] and stages == {0, 1}
    assert ablate.measure(parts | {"options": {"affine": False}}, 18, 1, 10).params < cost.params
    assert all(architecture_of({kind: name}, 18, 1, 10).uses_outside_code for kind, name in parts.items())


@pytest.mark.parametrize("kind", ["norm", "act", "mlp", "stem", "downsample"])
def test_a_part_of_the_wrong_shape_is_named(kind):
    getattr(ablate, f"register_{kind}")("flat")(lambda spec, *_: nn.Flatten())
    with pytest.raises(ablate.InputError, match=rf"model\.{kind}: the {kind} 'flat' does not run: .*turned the shape"):
        ablate.measure({kind: "flat"}, 16)
