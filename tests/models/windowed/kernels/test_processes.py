"""What needs a process of its own, since Triton reads TRITON_INTERPRET when it is first imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ablate.models.kernel_switch import are_kernels_allowed, kernels_allowed
from tests.studies import ROOT

STEP = """
import torch
from ablate.models.families import architecture_of  # `build_model` loads torch's FLOP counter, which looks for Triton
net = architecture_of({"block": ["attention", "spatial_mlp"]}, 16, 3, 10).build()
net(torch.randn(2, 3, 16, 16)).sum().backward()
assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
"""


def python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_kernels_agree_in_the_interpreter(marks):
    pytest.importorskip("triton")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("agreement", "choice", "whole_models")]
    done = python("-m", "pytest", "-n0", "-m", f"{marks} and not cuda", *files, interpret=True)
    summary = done.stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


def test_without_triton_a_model_trains_after_one_line():
    (line,) = python("-c", f"import sys; sys.modules['triton'] = None\n{STEP}", interpret=True).stderr.splitlines()
    assert line.startswith("Every kernel is set aside") and "triton" in line


def test_the_switch_imports_no_torch_and_a_cpu_no_triton():
    switch = "import sys, ablate.models.kernel_switch; assert 'torch' not in sys.modules"
    assert not python("-c", f"{switch}\n{STEP}\nassert 'triton' not in sys.modules", interpret=False).stderr


def test_the_switch_nests_and_outlasts_an_error():
    with pytest.raises(KeyError), kernels_allowed(False):
        with kernels_allowed(True):
            assert are_kernels_allowed()
        assert not are_kernels_allowed()
        raise KeyError
    assert are_kernels_allowed()
