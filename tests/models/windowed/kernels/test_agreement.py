"""Each kernel against its plain form in float64, and whole models against timm's.

These run on a GPU, or on a CPU with TRITON_INTERPRET=1, which is how `test_processes.py` runs them.
"""

import copy
import importlib
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ablate
from ablate.execution.workers.inline import InlineExecutor
from ablate.models.counting import count
from ablate.models.families import architecture_of
from ablate.models.kernels import kernels_allowed
from ablate.models.windowed.block import build_block
from ablate.models.windowed.kernels import choice
from ablate.models.windowed.kernels.fusing import Branch, LayerNorm, add_and_norm, linear_and_act
from ablate.models.windowed.naming import translate
from ablate.models.windowed.specs import BlockSpec
from ablate.training.casting import CastTogether
from ablate.training.signature import _probe, signature_of
from benchmarks.speed.peers import Shape, conv_swin_mlp, timm_swin
from tests.execution.made_up import run_on
from tests.studies import study
from tests.training import stand_in

DEVICE = "cpu" if choice.INTERPRETED else "cuda"
pytestmark = [pytest.mark.usefixtures("without_tf32"), *([] if choice.INTERPRETED else [pytest.mark.cuda])]

TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}  # of the largest value
OPERATIONS = {"attention": "window_attention", "spatial_mlp": "spatial_mlp"}
SMALL = {"patch_size": 2, "embed_dim": 8, "depths": [2, 1], "heads": 1, "window_size": 3, "mlp_ratio": 2}
OLD_CARD = DEVICE == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
DTYPES = [dtype for dtype in TOLERANCES if not (OLD_CARD and dtype == torch.bfloat16)]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
both_mixers = pytest.mark.parametrize("block", OPERATIONS)


class Operations(TorchDispatchMode):
    """Counts the operations that run, by name."""

    def __init__(self):
        super().__init__()
        self.all, self.kernels = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.all[func.overloadpacket.__name__] += 1
        if func.namespace == "ablate":
            self.kernels[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def nothing_is_set_aside():
    verdicts = choice._verdicts  # a test that breaks a kernel swaps these for its own
    yield
    assert [key for key, agrees in verdicts.items() if not agrees] == []


def both_ways(**counts):
    return counts | {f"{name}_backward": number for name, number in counts.items()}


def autocast(dtype):
    return torch.autocast(DEVICE, dtype, enabled=dtype in (torch.float16, torch.bfloat16), cache_enabled=False)


def randomised(module, std=0.2):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(std * torch.randn_like(parameter))
    return module.to(DEVICE)


def small(**section):
    return randomised(ablate.build_model(SMALL | section, (10, 8), 3, 5)), torch.randn(3, 3, 10, 8, device=DEVICE)


def results(form, module, inputs, dtype=torch.float32):
    """The outputs, and the gradients of the inputs and the parameters."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    with autocast(dtype):
        outputs = form(module, *inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    gradients = [torch.randn(y.shape).bfloat16().to(y) for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [*inputs, *module.parameters()], gradients)]


def call(module, x):
    return module(x)


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max().clamp(min=1)


def assert_agrees(form, plain, module, inputs, dtype, **kernels):
    with Operations() as ran:
        found = results(form, module, inputs, dtype)
    assert ran.kernels == both_ways(**kernels)
    assert_near(found, results(plain, copy.deepcopy(module).double(), [x.double() for x in inputs]), TOLERANCES[dtype])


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


@pytest.mark.parametrize(("block", "peer"), [("attention", timm_swin), ("spatial_mlp", conv_swin_mlp)])
def test_logits_and_gradients_through_the_kernels_are_the_peers(block, peer):
    shape = Shape("small", 16, 2, 12, (2, 2), (1, 2), 4, 3)
    theirs, images = randomised(peer(shape), std=0.1).eval(), torch.randn(2, 3, 16, 16, device=DEVICE)
    ours = ablate.load_weights(ablate.build_model(shape.section(block), 16, 3, 10), theirs.state_dict()).to(DEVICE)
    with Operations() as ran:
        logits = [net(images) for net in (ours, theirs)]
        sum(output.square().mean() for output in logits).backward()
    assert ran.kernels == both_ways(add_and_norm=11, biased_gelu=4, **{OPERATIONS[block]: 4})
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    gradients = translate({name: parameter.grad for name, parameter in theirs.named_parameters()})
    torch.testing.assert_close({name: p.grad for name, p in ours.named_parameters()}, gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "section",
    [
        {"block": ["spatial_mlp", "attention"], "drop_path": 0.5, "position": "both"},
        {"block": ["pooling", "conv"], "mlp": ["glu", "none"], "stem": "conv", "downsample": "pool"},
        {"block": ["identity", "attention"], "layer_scale": 0.5, "act": "relu", "downsample": "conv"},
        {"block": "attention", "norm": ["rms", "layer"], "position": "none", "drop_path": 0.5},
        {"block": "attention", "depths": [2], "window_size": "global", "pool": "token", "position": "absolute"},
    ],
    ids=range(5),
)
def test_the_switch_changes_nothing_but_rounding(section):
    net, images = small(**section)
    with Operations() as on:
        found = results(call, net, [images])
    with Operations() as off, kernels_allowed(False):
        expected = results(call, net, [images])
    assert on.kernels and not off.kernels
    assert_near(found, expected, 1e-4)


@pytest.mark.slow
@every_dtype
def test_a_step_repeats_bit_for_bit_with_no_atomics_and_no_wait(dtype):
    net, images = small(block=["pooling", "attention", "spatial_mlp"], depths=[1, 2, 1], drop_path=0.2)
    together = CastTogether(net)
    form = call if dtype == torch.float32 else lambda net, x: together(x, dtype)
    first = results(form, net, [images], dtype)
    with Operations() as ran:
        again = results(form, net, [images], dtype)
    assert len(ran.kernels) == 8 and all(map(torch.equal, first, again))
    assert not [name for name in ran.all if name.startswith(("index_add", "index_put", "scatter", "_local_scalar"))]


@pytest.mark.slow
def test_casting_together_gives_autocasts_results():
    net, images = small(block="attention")
    together = CastTogether(net)
    found = results(lambda net, x: together(x, torch.float16), net, [images], torch.float16)
    assert_near(found, results(call, net, [images], torch.float16), 2e-3)
    assert_near(found, results(call, copy.deepcopy(net).double(), [images.double()]), 2e-2)


@pytest.mark.slow
def test_a_hook_on_any_layer_sees_what_it_would_without_kernels():
    net, images = small(block="attention", depths=[2], patch_size=4)
    for name, layer in net.stages.named_modules():
        seen = []
        with layer.register_forward_hook(lambda _, __, output, seen=seen: seen.append(output)), torch.no_grad():
            logits = net(images)
            with kernels_allowed(False):
                assert_near([logits], [net(images)], 1e-4)
        if not name.endswith("_windows"):  # which are only ever called by their methods
            assert len(seen) == (0 if name.endswith("positions") else 2), name
            assert_near([x.flatten() for x in seen[:1]], [x.flatten() for x in seen[1:]], 1e-4)


def test_a_plugins_parts_are_called_and_get_the_type_that_they_would_without_kernels():
    seen = []

    class Noted(nn.Module):
        def __init__(self, spec, kind):
            super().__init__()
            self.kind, self.norm = kind, ablate.build_norm(spec) if kind == "mlp" else nn.Identity()

        def forward(self, x, *_):
            seen.append((self.kind, x.dtype))
            return self.norm(x).tanh()

    for kind in ("mixer", "norm", "act", "mlp"):
        getattr(ablate, f"register_{kind}")("noted")(lambda spec, kind=kind: Noted(spec, kind))
    parts = {"mlp": ["noted", "plain"], "norm": ["layer", "noted"], "act": "noted"}
    net, images = small(block=["noted", "attention"], **parts)
    calls = []
    for allowed in (True, False):
        seen.clear()
        with kernels_allowed(allowed):
            calls.append((results(call, net, [images], torch.float16), list(seen)))
    assert calls[0][1] == calls[1][1] and {kind for kind, _ in seen} == {"mixer", "norm", "act", "mlp"}
    assert_near(calls[0][0], calls[1][0], 2e-2)


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(choice, "_verdicts", {})
    monkeypatch.setattr(choice, "_announced", set())


def break_launches(monkeypatch, file, fault):
    """`fault` gets a launch's first argument, its others by name, and whether it is on the way back."""
    module = importlib.import_module(f"ablate.models.windowed.kernels.{file}")

    def launch(kernel, grid, *arguments, _launch=module.launch, **named):
        _launch(kernel, grid, *arguments, **named)
        fault(dict(zip(kernel.arg_names, arguments, strict=False)), named.get("BACKWARD", "apart" in named))

    monkeypatch.setattr(module, "launch", launch)


def wrong_output(tensors, backward):
    if not backward:
        tensors.get("OUT", tensors.get("Y")).view(-1)[-1] += 0.01


def wrong_gradient(tensors, backward):
    if backward:
        tensors["SUMS"].view(-1)[0] = torch.nan


def no_compiler(tensors, backward):
    raise RuntimeError("at 3:4:\n    x = 1\nFailed to find C compiler")


@pytest.mark.parametrize("fault", [wrong_output, wrong_gradient, no_compiler])
@pytest.mark.parametrize(
    ("file", "block", "name", "operation"),
    [
        ("addressing", "attention", "attention", "window_attention"),
        ("addressing", "spatial_mlp", "spatial MLP", "spatial_mlp"),
        ("layer_norm", "identity", "LayerNorm", "add_and_norm"),
        ("gelu", "identity", "GELU", "biased_gelu"),
    ],
)
def test_a_faulty_kernel_is_set_aside_with_one_line(
    file, block, name, operation, fault, unchecked, monkeypatch, capsys
):
    break_launches(monkeypatch, file, fault)
    net, images = small(block=block, depths=[1, 1], patch_size=4)
    with Operations() as ran:
        found = results(call, net, [images])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"The {name} kernel is set aside")
    assert ("Failed to find C compiler" if fault is no_compiler else "differ by") in line
    assert ran.kernels and operation not in ran.kernels
    with kernels_allowed(False):
        assert_near(found, results(call, net, [images]), 1e-4)


def test_running_out_of_memory_in_the_check_is_no_verdict(unchecked, monkeypatch, capsys):
    def full(tensors, backward):
        raise torch.OutOfMemoryError("CUDA out of memory")

    norm, x = LayerNorm(8).to(DEVICE), torch.randn(2, 8, device=DEVICE)
    with monkeypatch.context() as patch:
        break_launches(patch, "layer_norm", full)
        assert torch.equal(norm(x), F.layer_norm(x, [8], norm.weight, norm.bias))
    with Operations() as ran:
        norm(x)
    assert ran.kernels == {"add_and_norm": 1} and not capsys.readouterr().err


def test_a_shape_is_checked_once_in_any_mode_and_draws_from_no_global_generator(unchecked, monkeypatch):
    def states():
        return random.getstate(), torch.get_rng_state().tolist(), [s.tolist() for s in torch.cuda.get_rng_state_all()]

    net, images = small(block=["attention", "spatial_mlp"], depths=[1, 1])
    before = states()
    with torch.inference_mode():
        net(images[:1])
    assert states() == before and choice._verdicts and all(choice._verdicts.values())
    monkeypatch.setattr(choice, "_compare", lambda *_: pytest.fail("checked again"))
    with Operations() as ran:
        results(call, copy.deepcopy(net), [images])
    assert len(ran.kernels) == 8


def test_a_model_that_was_built_in_inference_mode_costs_no_kernel_its_trust(unchecked, capsys):
    with torch.inference_mode():
        net, images = small(block=["attention", "spatial_mlp"], depths=[1, 1])
        assert net(images).isfinite().all()
    assert all(choice._verdicts.values()) and not capsys.readouterr().err


@pytest.mark.slow
def test_torch_compile_keeps_the_mixers_kernels_in_one_graph_and_takes_the_rest():
    from torch._dynamo.backends.common import aot_autograd

    def note(graph, inputs):
        kernels.update(node.target._opname for node in graph.graph.nodes if str(node.target).startswith("ablate"))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    (net, images), kernels = small(block=["attention", "spatial_mlp"], depths=[1, 1]), Counter()
    expected = results(call, net, [images], torch.float16)
    compiled = torch.compile(net, backend=aot_autograd(fw_compiler=note), fullgraph=True, dynamic=False)
    assert_near(results(call, compiled, [images], torch.float16), expected, 2e-2)
    LayerNorm(1001).to(DEVICE)(torch.randn(1, 1001, device=DEVICE))  # as a neighbour's new shape would be checked
    with torch.compiler.set_stance("fail_on_recompile"):
        results(call, compiled, [images], torch.float16)
    torch.compiler.reset()
    assert kernels == both_ways(window_attention=1, spatial_mlp=1)


@pytest.mark.slow
def test_counts_signatures_and_exports_take_the_plain_form(monkeypatch):
    section = SMALL | {"block": ["attention", "spatial_mlp"], "depths": [1, 1]}
    net, images = small(**section)
    net(images)
    program = torch.export.export(net.eval(), (images,))
    assert "ablate" not in str(program.graph)

    def single_precision_only(architecture, dtype):
        if dtype == torch.float64:
            raise TypeError
        return _probe(architecture, dtype)

    monkeypatch.setattr("ablate.training.signature._probe", single_precision_only)
    with Operations() as ran:
        signature_of(architecture_of(section, (10, 8), 3, 5))
        assert count(net, images[:1])[0].flops == ablate.measure(section, (10, 8), 3, 5).flops
        assert net.to("meta")(images.to("meta")).shape == (3, 5)
    assert not ran.kernels


@pytest.mark.cuda
@both_mixers
def test_a_graph_of_a_real_step_replays_it_bit_for_bit(block):
    net = ablate.build_model({"block": block, "embed_dim": 96, "window_size": 7, "patch_size": 2}, 56).cuda()
    images, graph = torch.randn(64, 3, 56, 56, device="cuda"), torch.cuda.CUDAGraph()

    def step():
        with autocast(torch.float16):
            return torch.autograd.grad(net(images).float().square().mean(), list(net.parameters()))

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()), Operations() as ran:
        eager = step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    graph.replay()
    assert len(ran.kernels) == 6 and all(map(torch.equal, eager, replayed))


@pytest.mark.skipif(DEVICE == "cuda", reason="the stand-in plays a card on a CPU")
def test_a_study_replays_the_kernels_in_its_graph_unless_it_turns_them_off(images, tmp_path, monkeypatch):
    def trained(**resources):
        model = {"block": ["attention", "spatial_mlp"], "depths": [1, 1], "heads": 1, "drop_path": 0.2, "patch_size": 8}
        content = study(tmp_path / "few.npz", model=model, train={"epochs": 1, "batch_size": 4}, resources=resources)
        return run_on(InlineExecutor(), content, tmp_path / str(resources)).records[0].curve[0].loss

    def noted(graph):
        captured.append({call[0].overloadpacket.__name__ for call in graph.calls if call[0].namespace == "ablate"})
        return end(graph)

    data = np.load(images)
    np.savez(tmp_path / "few.npz", train_images=data["train_images"][:22], train_labels=np.arange(22) % 2)
    card, captured, end = stand_in.install(monkeypatch), [], stand_in.Graph.capture_end
    monkeypatch.setattr(stand_in.Graph, "capture_end", noted)
    assert trained() == pytest.approx(trained(kernels="never"), rel=1e-4)
    assert len(captured[0]) == 8 and not captured[1] and card.replays == 2 * 4
