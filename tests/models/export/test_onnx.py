"""Writing ONNX: what is translated, and how a layer that is not gets named."""

import os
import subprocess
import sys

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ablate.errors import RunFailed
from ablate.models.export.onnx import as_if_trained, temporary_onnx, write_onnx
from ablate.models.export.pooling import PlainPooling
from ablate.models.families import architecture_of
from ablate.models.family import DataShape
from ablate.usercode.references import registered_reference
from tests.studies import ROOT


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 14)), min_size=1, max_size=3))
def test_plain_pooling_equals_torchs_adaptive_pooling(sides):
    lengths, sizes = zip(*sides, strict=True)
    pool = getattr(nn, f"AdaptiveMaxPool{len(sides)}d")(sizes)
    images = torch.randn(2, 3, *lengths, generator=torch.Generator().manual_seed(0))
    with PlainPooling():
        found = pool(images)
    assert torch.equal(found, pool(images))


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.FractionalMaxPool2d(2, 5), "no translation of aten.fractional_max_pool2d"),
        (Branching(), "return x if x.sum() > 0 else -x"),
    ],
)
def test_one_line_names_the_layer_that_cannot_be_exported(layer, words, tmp_path, capfd):
    net = nn.Sequential(nn.ReLU(), nn.Sequential(layer), nn.Flatten()).eval()
    with pytest.raises(RunFailed) as raised:
        write_onnx(net, DataShape((8, 8), 1, 2), tmp_path / "model.onnx")
    (line,) = str(raised.value).splitlines()
    assert line.startswith(f"layer 1.0 ({type(layer).__name__}) cannot be written as ONNX") and words in line
    assert capfd.readouterr() == ("", "")


def test_an_untrained_network_is_timed_with_all_its_weights():
    def zeros(num_classes):
        return shared

    shared = nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten())
    nn.init.zeros_(shared[0].bias)
    architecture = architecture_of({"factory": registered_reference(zeros)}, 8, 1, 2)
    with as_if_trained(architecture) as net, temporary_onnx(net, architecture.shape, "zeros") as file:
        (conv,) = [node for node in onnx.load(file).graph.node if node.op_type == "Conv"]
    assert len(conv.input) == 3 and not shared[0].bias.any()


def test_telemetry_is_off_before_onnxruntime_is_imported():
    code = """\
import os, sys
from ablate.models.export.runtime import load_onnxruntime
assert "onnxruntime" not in sys.modules
class Spy:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY", "unset"))
sys.meta_path.insert(0, Spy())
load_onnxruntime()
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.stderr == "1\n"
