"""Whole models with kernels: against timm's, against their plain form, and under hooks, compilers and graphs."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import ablate
from ablate.execution.workers.inline import InlineExecutor
from ablate.models.counting import count
from ablate.models.families import architecture_of
from ablate.models.kernel_switch import kernels_allowed
from ablate.models.windowed.kernels.fusing import LayerNorm
from ablate.models.windowed.pretrained import translate
from ablate.training.casting import CastTogether
from ablate.training.signature import _probe, signature_of
from benchmarks.speed.peers import Shape, conv_swin_mlp, timm_swin
from tests.execution.made_up import run_on
from tests.models.windowed.kernels.comparing import (
    DEVICE,
    MARKS,
    OPERATIONS,
    SMALL,
    Operations,
    assert_near,
    autocast,
    both_mixers,
    both_ways,
    call,
    every_dtype,
    randomised,
    results,
    small,
)
from tests.studies import study
from tests.training import stand_in

pytestmark = MARKS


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
