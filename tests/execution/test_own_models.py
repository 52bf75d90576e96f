"""A user's class, in a package beside the study file, from the study to an export."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import ablate
from ablate.usercode.plugins import load_plugins
from tests.execution.made_up import pretend_run
from tests.studies import TINY, command, records, study, write_study

PACKAGE = {
    "__init__.py": "",
    "layers.py": "from torch import nn\n\ndef act():\n    return nn.ReLU()\n",
    "nets.py": """\
from torch import nn

from .layers import act

class Net(nn.Module):
    def __init__(self, num_classes=1000, in_chans=3, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(in_chans, width, 4, 4), nn.BatchNorm2d(width), act(), nn.Flatten())
        self.head = nn.LazyLinear(num_classes)

    def forward(self, x):
        return self.head(self.body(x))
""",
}
NET = "lab/nets.py:Net"
ARMS = {
    "swin": {},
    "other parts": {"model.block": "conv", "model.norm": "batch", "model.mlp": "swiglu", "model.stem": "conv"},
    "timm": {"model.timm": "test_resnet"},
    "mine": {"model.factory": NET, "model.input_size": 12, "model.normalise": "imagenet"},
}


@pytest.fixture
def lab(tmp_path, images):
    (package := tmp_path / "project" / "lab").mkdir(parents=True)
    for name, code in PACKAGE.items():
        (package / name).write_text(code)
    content = study(images, model=TINY | {"block": "attention"}, ablation={"arms": ARMS, "seeds": 1})
    return write_study(package.with_name("s.yaml"), content | {"resources": {"gpus_per_trial": 0}})


def accuracy_of(net, images):
    data, steps = np.load(images), net.preprocessing
    pixels = (torch.tensor(data["val_images"])[:, None] / 255 - steps["mean"][0]) / steps["std"][0]
    return (net(pixels).argmax(1).numpy() == data["val_labels"]).mean()


def test_four_kinds_of_model_in_one_ablation_need_only_their_run_folder(lab, images, tmp_path, capsys):
    run = ablate.run_study(lab, tmp_path / "run", in_process=True)
    assert run.trials["accuracy"].min() > 0.25
    assert [record.name for record in records(run.path)][1:3] == ["001-other_parts-seed0", "002-timm-seed0"]
    shutil.rmtree(lab.parent)
    for trial, accuracy in run.trials["accuracy"].items():
        load_plugins([])
        command(capsys, "export", run.path, "--out", tmp_path / str(trial), "--trial", trial)
        assert accuracy_of(ablate.load_model(tmp_path / str(trial)), images) == pytest.approx(accuracy)
    assert [(tmp_path / str(trial) / "lab").exists() for trial in range(4)] == [False, False, False, True]
    steps = ablate.load_model(tmp_path / "3").preprocessing
    assert (steps["input_size"], steps["mean"]) == ((12, 12), pytest.approx([0.449]))
    load_plugins([])
    assert len(pretend_run(run.path / "study.yaml", run.path, overrides=["ablation.seeds=2"]).records) == 8


@pytest.fixture
def exported(lab, tmp_path, capsys):
    overrides = ["ablation=null", f"model={{factory: {NET}}}", "train.epochs=1"]
    run = ablate.run_study(lab, tmp_path / "run", overrides=overrides, in_process=True)
    command(capsys, "export", run.path, "--out", tmp_path / "model")
    load_plugins([])
    return tmp_path / "model", lambda: pretend_run(lab, run.path, overrides=overrides)


def test_the_class_is_judged_by_what_it_computes(lab, exported):
    layers, (_, resume) = lab.parent / "lab" / "layers.py", exported
    layers.write_text(PACKAGE["layers.py"] + "# Tidied.\n")
    nets = layers.with_name("nets.py")
    nets.write_text(PACKAGE["nets.py"].replace("width=8", "width=8, unused=0"))
    assert len(resume().records) == 1
    layers.write_text(PACKAGE["layers.py"].replace("ReLU", "GELU"))
    with pytest.raises(ablate.InputError, match="has changed: its outputs differ"):
        resume()


def test_it_retrains_from_the_runs_copy_and_predicts_once_trusted(lab, exported, tmp_path, capsys):
    shutil.rmtree(lab.parent)
    for _ in range(2):
        command(capsys, "retrain", tmp_path / "run", "--out", tmp_path / "longer", "--in-process")
        load_plugins([])
    Image.new("L", (20, 20)).save(tmp_path / "a.png")
    predict = ["predict", tmp_path / "longer", tmp_path / "a.png", "--out", tmp_path / "a.csv"]
    assert "--trust-code" in command(capsys, *predict, status=2)
    command(capsys, *predict, "--trust-code")
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 2


def test_a_network_keeps_its_own_preprocess(exported):
    nets = (folder := exported[0]) / "lab" / "nets.py"
    own = "self.preprocess(x)))\n\n    def preprocess(self, x):\n        return 0 * x\n"
    nets.write_text(nets.read_text().replace("x))\n", own))
    net = ablate.load_model(folder, trust_code=True)
    black, white = (net.preprocess(Image.new("L", (9, 9), level))[None] for level in (0, 255))
    assert not torch.equal(black, white) and torch.equal(net(black), net(white))


def test_an_export_runs_no_code_unasked(exported):
    folder, _ = exported
    with pytest.raises(ablate.InputError, match="trust_code=True"):
        ablate.load_model(folder)
    assert "lab.nets" not in sys.modules
    assert type(ablate.load_model(folder, trust_code=True)).__name__ == "Net"
    config = json.loads((folder / "config.json").read_text())
    for reference, args in (("shutil:rmtree", {"path": str(folder)}), ("torch.nn.modules.linear:Identity", {})):
        changed = {"model": {"factory": reference, "args": args}, "factories": {reference: reference.partition(":")[0]}}
        for factories in (changed["factories"], {}):
            (folder / "config.json").write_text(json.dumps(config | changed | {"factories": factories}))
            with pytest.raises(ablate.InputError, match=r"no code is run unasked|is not loaded"):
                ablate.load_model(folder)


def test_imported_code_that_computes_something_else_is_refused(exported, tmp_path):
    folder, _ = exported
    other = shutil.copytree(folder, tmp_path / "other")
    layers = other / "lab" / "layers.py"
    layers.write_text(layers.read_text().replace("ReLU", "Tanh"))
    ablate.load_model(folder, trust_code=True)
    assert ablate.load_model(folder).classes
    ablate.load_model(other, trust_code=True)
    with pytest.raises(ablate.InputError, match="not the code that the model was trained with"):
        ablate.load_model(folder)
