"""A kernel serves only once it has agreed with its plain form, and a faulty one is set aside."""

import copy
import importlib
import random

import pytest
import torch
import torch.nn.functional as F

from ablate.models.kernel_switch import kernels_allowed
from ablate.models.windowed.kernels import choice
from ablate.models.windowed.kernels.fusing import LayerNorm
from tests.models.windowed.kernels.comparing import (
    DEVICE,
    MARKS,
    Operations,
    assert_near,
    call,
    results,
    small,
)

pytestmark = MARKS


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
