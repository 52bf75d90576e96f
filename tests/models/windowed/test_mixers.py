"""Every mixer and shift, over random geometries, against loops and formulas written from the definitions."""

import weakref
from dataclasses import replace
from itertools import product
from math import ceil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import ablate
from ablate.models.counting import count
from ablate.models.kernel_switch import kernels_allowed
from ablate.models.windowed.block import build_block
from ablate.models.windowed.mixers.attention import fused_attention
from ablate.models.windowed.specs import BlockSpec
from ablate.models.windowed.windows import CACHED_BATCH_SIZES, Windows

MIXERS = ["attention", "spatial_mlp", "pooling", "identity"]
SHIFTS = ["pad", "mask", "cyclic", "none"]
every_mixer = pytest.mark.parametrize("block", MIXERS)


@st.composite
def specs(draw):
    size, side, heads = draw(st.tuples(*[st.integers(1, 8)] * 2)), draw(st.integers(1, 5)), draw(st.integers(1, 3))
    return BlockSpec(
        block="identity",
        width=heads * draw(st.integers(2, 3)),
        map_size=size,
        heads=heads,
        window=(min(side, size[0]), min(side, size[1])),
        shift=draw(st.sampled_from(SHIFTS)),
        mlp_width=5,
        relative_position=draw(st.booleans()),
    )


def random_block(spec):
    torch.manual_seed(0)
    block = build_block(spec).double()
    for parameter in block.parameters():
        parameter.data.normal_()
    return block, torch.randn(2, *spec.input_shape, dtype=torch.float64, requires_grad=True)


def place(spec, token):
    """A token's window and its row and column within it."""
    windows, cells = [], []
    for at, size, side in zip(token, spec.map_size, spec.window, strict=True):
        moved = at - (side // 2 if size > side and spec.shift != "none" else 0)
        if spec.shift == "cyclic":
            moved %= ceil(size / side) * side
        windows.append(moved // side)
        cells.append(moved % side)
    return tuple(windows), tuple(cells)


def naive(spec, mixer, x):
    tokens, (rows, columns), d = list(product(*map(range, spec.map_size))), spec.window, spec.width // spec.heads
    outputs = []
    for token in tokens:
        window, (row, column) = place(spec, token)
        seen = [other for other in tokens if place(spec, other)[0] == window]
        cells = [place(spec, other)[1] for other in seen]
        me, others = x[:, token[0], token[1]], torch.stack([x[:, r, c] for r, c in seen], 1)
        if spec.block == "identity":
            outputs.append(me)
        elif spec.block == "pooling":
            outputs.append(others.mean(1) - me)
        elif spec.block == "spatial_mlp":
            weights = mixer.weight[:, row * columns + column, [r * columns + c for r, c in cells]]
            mixed = torch.einsum("hn,bnhd->bhd", weights, others.unflatten(2, (spec.heads, d)))
            outputs.append((mixed + mixer.bias[:, row * columns + column, None]).flatten(1))
        else:
            q = mixer.qkv(me).unflatten(1, (3, spec.heads, d))[:, 0]
            _, k, v = mixer.qkv(others).unflatten(2, (3, spec.heads, d)).unbind(2)
            scores = torch.einsum("bhd,bnhd->bnh", q, k) / d**0.5
            if spec.relative_position:
                offsets = [(row - r + rows - 1) * (2 * columns - 1) + column - c + columns - 1 for r, c in cells]
                scores = scores + mixer.bias_table[offsets]
            outputs.append(mixer.proj(torch.einsum("bnh,bnhd->bhd", scores.softmax(1), v).flatten(1)))
    return torch.stack(outputs, 1).view_as(x)


def with_gradients(output, inputs):
    torch.manual_seed(1)
    return output, *torch.autograd.grad(output, inputs, torch.randn(output.shape, dtype=output.dtype))


@every_mixer
@settings(max_examples=30)
@given(spec=specs())
def test_a_block_equals_a_loop_over_tokens(block, spec):
    spec = replace(spec, block=block)
    module, x = random_block(spec)
    mixed = x + naive(spec, module.mixer, module.norm1(x))
    expected = mixed + module.mlp.fc2(torch.nn.functional.gelu(module.mlp.fc1(module.norm2(mixed))))
    inputs = [x, *module.parameters()]
    torch.testing.assert_close(with_gradients(module(x), inputs), with_gradients(expected, inputs))


@every_mixer
@settings(max_examples=30)
@given(spec=specs())
def test_pad_equals_mask(block, spec):
    (padded, x), (masked, _) = (random_block(replace(spec, block=block, shift=shift)) for shift in ("pad", "mask"))
    torch.testing.assert_close(padded(x), masked(x), atol=1e-9, rtol=1e-9)


@every_mixer
@settings(max_examples=30)
@given(spec=specs(), data=st.data())
def test_a_token_influences_its_own_window_and_no_other(block, spec, data):
    module, x = random_block(spec := replace(spec, block=block))
    tokens = list(product(*map(range, spec.map_size)))
    token, nudged = data.draw(st.sampled_from(tokens)), x.detach().clone()
    nudged[0, token[0], token[1]] += 1
    changed = (module.mixer(nudged) != module.mixer(x)).any(-1)
    window = {token} if block == "identity" else {t for t in tokens if place(spec, t)[0] == place(spec, token)[0]}
    assert {t for t in tokens if changed[0][t]} <= window
    assert not changed[1].any()


@every_mixer
@settings(max_examples=25)
@given(
    size=st.tuples(*[st.integers(3, 21)] * 2),
    patch=st.integers(1, 3),
    depths=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    side=st.integers(1, 6),
    shift=st.sampled_from(SHIFTS),
)
def test_the_count_equals_a_closed_formula(block, size, patch, depths, side, shift):
    height, width, c = ceil(size[0] / patch), ceil(size[1] / patch), 4
    flops = height * width * 3 * patch**2 * c
    for stage, depth in enumerate(depths):
        if stage:
            height, width, c = ceil(height / 2), ceil(width / 2), 2 * c
            flops += height * width * 2 * c * c
        n = min(side, height) * min(side, width)
        for index in range(depth):
            pads = shift == "pad" and index % 2 and side > 1
            windows = (ceil(height / side) + (pads and height > side)) * (ceil(width / side) + (pads and width > side))
            mixing = {"attention": 4 * n * c * c + 2 * n * n * c, "spatial_mlp": n * n * c}.get(block, 0)
            flops += windows * mixing + height * width * 2 * 3 * c * c
    section = {"block": block, "shift": shift, "patch_size": patch, "embed_dim": 4, "depths": depths, "heads": 2}
    section |= {"window_size": side, "mlp_ratio": 3}
    cost = ablate.measure(section, size, 3, 7)
    assert cost.flops == flops + 7 * c
    assert cost == count(ablate.build_model(section, size, 3, 7), torch.randn(1, 3, *size))[0]


def test_stochastic_depth_drops_whole_images_and_keeps_the_mean():
    spec = BlockSpec(block="identity", width=2, map_size=(2, 2), heads=1, window=(1, 1), shift="none", mlp_width=2)
    torch.manual_seed(0)
    added = build_block(replace(spec, drop_path=0.25))._add(torch.zeros(4000, 2, 2, 2), torch.ones(4000, 2, 2, 2))
    assert added.flatten(1).std(1).max() == 0
    assert added.mean() == pytest.approx(1, abs=0.04)
    assert (added == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    rates = [b.drop_path for stage in ablate.build_model({"drop_path": 0.3}, 32).stages for b in stage.blocks]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3])


def test_other_batch_sizes_free_no_indices_that_a_step_has_read():
    windows = Windows(torch.tensor([[2, 0, 1]]))
    read = [weakref.ref(indices) for indices in windows._indices(8)]
    for batch in range(1, 20):
        x = torch.randn(batch, 3, 2)
        assert torch.equal(windows.split(x).view_as(x), x[:, [2, 0, 1]])
    assert all(kept() is indices for kept, indices in zip(read, windows._indices(8), strict=True))
    assert len(windows._cached) == CACHED_BATCH_SIZES


def test_measuring_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    ablate.measure({"embed_dim": 26}, 40)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.cuda
@pytest.mark.parametrize(("block", "shift"), list(product(MIXERS, SHIFTS)))
def test_a_gpu_gives_the_cpus_results(block, shift, without_tf32):
    net, images = ablate.build_model({"block": block, "shift": shift, "window_size": 3}, 28), torch.randn(4, 3, 28, 28)
    results = []
    for device in ("cpu", "cuda"):
        logits = net.to(device)(images.to(device))
        results.append([t.cpu() for t in (logits, *torch.autograd.grad(logits.sum(), list(net.parameters())))])
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("size", [3, 8, 12])
def test_fused_attention_gets_heads_of_a_multiple_of_8_and_gives_the_same_results(size, monkeypatch):
    sizes, kernel = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda *qkv, **options: sizes.extend(each.shape[-1] for each in qkv[:3]) or kernel(*qkv, **options),
    )
    qkv, bias = torch.randn(3, 2, 4, 9, size, requires_grad=True), torch.randn(1, 4, 9, 9, requires_grad=True)
    plain = (qkv[0] @ qkv[1].mT / size**0.5 + bias).softmax(-1) @ qkv[2]
    results = [(y, *torch.autograd.grad(y.square().sum(), (qkv, bias))) for y in (fused_attention(qkv, bias), plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert sizes == [16 if size == 12 else 8] * 3


@pytest.mark.cuda
@kernels_allowed(False)
def test_the_default_model_needs_no_fallback_from_fused_attention():
    net = ablate.build_model({"block": "attention"}, 32).cuda()
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]), torch.autocast("cuda"):
        net(torch.randn(4, 3, 32, 32, device="cuda")).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
