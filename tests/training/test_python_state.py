"""A model with state of its own ends as an undisturbed trial does, wherever it is interrupted."""

import pytest

from ablate.execution.workers.inline import InlineExecutor
from ablate.execution.workers.trial import Trial
from ablate.usercode.plugins import load_plugins
from tests.execution.made_up import run_on
from tests.studies import study

NET = """\
import itertools, random, torch
from torch import nn

STEPS = []

class Net(nn.Linear):
    shared = 0

    def __init__(self, num_classes):
        super().__init__(256, num_classes)
        {}

    def forward(self, x):
        gain = 1.0
        if self.training:
            {}
        return super().forward(x.flatten(1)) * gain
"""
KEPT = {
    "nothing": ("pass", "pass"),
    "number": ("self.steps = 0", "self.steps += 1; gain = min(self.steps / 30, 1)"),
    "list": ("self.seen = []", "self.seen.append((len(x), x.mean())); gain = min(len(self.seen) / 30, 1)"),
    "tensor": ("self.level = torch.zeros(())", "gain = self.level.add_(0.03).clone()"),
    "buffer": ("self.register_buffer('level', torch.zeros(()), False)", "gain = self.level.add_(0.03).clone()"),
    "generator": ("self.own = torch.Generator().manual_seed(1)", "gain = torch.rand((), generator=self.own)"),
}
LOST = {
    "counter": ("self.steps = itertools.count(1)", "gain = min(next(self.steps) / 30, 1)"),
    "random": ("self.own = random.Random(1)", "gain = self.own.random()"),
    "alias": ("self.a = self.b = []", "self.a.append(0); gain = min(len(self.b) / 30, 1)"),
    "global": ("STEPS.clear()", "STEPS.append(0); gain = min(len(STEPS) / 30, 1)"),
    "class": ("Net.shared = 0", "Net.shared += 1; gain = min(Net.shared / 30, 1)"),
}


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("kind", "released"), [*((kind, False) for kind in KEPT | LOST), ("number", True), ("nothing", True)]
)
def test_it_resumes_to_the_same_result_or_starts_again(kind, released, images, tmp_path, monkeypatch, capsys):
    (tmp_path / "net.py").write_text(NET.format(*(KEPT | LOST)[kind]))
    content = study(images, resources={"checkpoint_every": 1e-9}, train={"epochs": 3})
    content["model"] = {"factory": f"{tmp_path}/net.py:Net"}
    (whole,) = run_on(InlineExecutor(), content, tmp_path / "whole").records
    write = Trial._write_checkpoint

    def write_as_released(trial, state):
        write(trial, {key: value for key, value in state.items() if not (released and key == "python")})

    class Interrupted(InlineExecutor):
        def poll(self):
            if (event := super().poll()) and len(event.curve or ()) == 2:
                raise Killed
            return event

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trial, "_write_checkpoint", write_as_released)
        run_on(Interrupted(), content, tmp_path / "cut")
    load_plugins([])
    (resumed,) = run_on(InlineExecutor(), content, tmp_path / "cut").records
    assert [epoch.loss for epoch in resumed.curve] == [epoch.loss for epoch in whole.curve]
    assert ("starts again" in capsys.readouterr().err) == (kind in LOST or (released and kind != "nothing"))
