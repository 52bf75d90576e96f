"""Heads and position tables, and what a pretrained model is assumed to be."""

import json
import re

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.data import ImageNetInfo
from torch import nn

import ablate
from ablate.console import diverted
from ablate.models.pretrained.config import PretrainedWeights
from ablate.models.probing.roles import roles_of
from ablate.plan.loading import load_study
from ablate.plan.planner import Planner
from ablate.study.train import OPTIMIZERS, TrainSpec
from ablate.training.optim.optimisers import make_optimizer
from tests.studies import TINY, planner_for

PARTS = ("fc", "norm", "conv", "mix", "grid", "token", "offsets", "gain")
TABLES = {"grid", "token", "offsets"}


class Net(nn.Module):
    def __init__(self, num_classes, order=PARTS):
        super().__init__()
        parts = {"fc": nn.Linear(4, num_classes), "norm": nn.BatchNorm1d(num_classes), "conv": nn.Conv2d(1, 4, 2, 2)}
        shapes = {"mix": (5, 5), "grid": (1, 4, 4), "token": (1, 1, 4), "offsets": (9, 2), "gain": (1, 5, 4)}
        parts |= {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
        for name in order:
            setattr(self, name, parts[name])

    def forward(self, x):
        x = self.conv(x).flatten(2).mT + 0.5 * self.grid
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) * self.gain
        bias = self.offsets[torch.arange(5)[:, None] - torch.arange(5)].permute(2, 0, 1)
        x = F.scaled_dot_product_attention(*[x[:, None].expand(-1, 2, -1, -1)] * 3, bias).mean(1)
        return self.norm(self.fc(((self.mix + torch.eye(5)) @ x).mean(1)))


def setting_of(net, key, **recipe):
    """Each parameter's, by its name."""
    groups = make_optimizer(net, TrainSpec(**recipe), 10).param_groups
    values = {parameter: group.get(key, 1) for group in groups for parameter in group["params"]}
    return {name: values[parameter] for name, parameter in net.named_parameters()}


def faster(net):
    return {name for name, scale in setting_of(net, "lr_scale", head_lr_factor=20).items() if scale == 20}


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.permutations(PARTS), st.integers(2, 6))
def test_the_order_of_declaration_changes_no_role(order, classes):
    net = ablate.build_model({"factory": Net, "args": {"order": order}}, 4, 1, classes)
    assert faster(net) == {"fc.weight", "fc.bias", "norm.weight", "norm.bias"} and roles_of(net).tables == TABLES


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_no_optimiser_decays_a_table(optimizer):
    decays = setting_of(ablate.build_model({"factory": Net}, 4, 1, 3), "weight_decay", optimizer=optimizer)
    assert {name for name, decay in decays.items() if decay} - {"gain"} == {"fc.weight", "conv.weight", "mix"}


def test_declared_roles_are_those_of_earlier_runs():
    net = ablate.build_model({"factory": Net, "roles": "declared"}, 4, 1, 3)
    assert faster(net) == {"conv.weight", "conv.bias"}
    assert setting_of(net, "weight_decay", optimizer="adamw")["grid"] == 0.1


def test_a_plugins_table_is_not_decayed():
    class Shifted(nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.table = nn.Parameter(torch.zeros(spec.window_tokens, spec.width))

        def forward(self, x, allowed):
            return x + self.table

    ablate.register_mixer("shifted")(Shifted)
    net = ablate.build_model(TINY | {"block": "shifted"}, 16, 1, 3)
    assert [decay for name, decay in setting_of(net, "weight_decay").items() if name.endswith("table")] == [0, 0]
    assert faster(net) == {"head.fc.weight", "head.fc.bias"}


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "levit_128s", "test_convnext", "test_vit"])
def test_the_traced_head_is_timms_classifier(name):
    net = ablate.build_model({"timm": name, "args": {"depth": 1} if "deit" in name else {}}, 64, 3, 7)
    listed = net.pretrained_cfg["classifier"]
    assert set(roles_of(net).head) == ({listed} if isinstance(listed, str) else set(listed))
    assert faster(net) == {name for name, _ in net.named_parameters() if name.startswith(listed)}


@pytest.mark.parametrize("classes", [3, 4])
def test_a_checkpoint_gives_all_but_the_head(tmp_path, classes):
    """With four classes, the convolution too has an output for each."""
    source = Net(4)
    source(torch.randn(3, 1, 4, 4))
    torch.save(source.state_dict(), tmp_path / "last.pth")
    state = ablate.build_model({"factory": Net, "weights": str(tmp_path / "last.pth")}, 4, 1, classes).state_dict()
    new = {name for name, tensor in source.state_dict().items() if not torch.equal(state[name], tensor)}
    assert {name.partition(".")[0] for name in new} == {"fc", "norm"} and "norm.running_mean" in new


def said_by(planner):
    said = []
    with diverted(said.append):
        return planner.candidate({}), " ".join(said)


@pytest.mark.parametrize(
    ("order", "setting", "is_kept"),
    [("synsets", "auto", True), ("alphabet", "auto", False), ("alphabet", True, True), ("synsets", False, False)],
)
def test_a_published_head_is_kept_only_for_its_own_order_of_classes(monkeypatch, order, setting, is_kept):
    published = timm.create_model("test_resnet").state_dict()
    monkeypatch.setattr(PretrainedWeights, "read", lambda source, ema: PretrainedWeights(source, published))
    monkeypatch.setattr(PretrainedWeights, "digest", "digest")
    names = ImageNetInfo().label_names() if order == "synsets" else sorted(ImageNetInfo().label_descriptions())
    study = load_study({"model": {"timm": "test_resnet", "pretrained": True, "keep_head": setting}})
    candidate, said = said_by(planner := Planner(study, 3, 1000, names))
    net = planner.recorded(candidate.record(0, 0)).architecture.build(published)
    assert torch.equal(net.fc.weight, published["fc.weight"]) == is_kept
    assert ("gets a new head" in said) == (setting == "auto" and not is_kept)
    assert (candidate.key == planner.candidate({"model.keep_head": True}).key) == is_kept


VIT = {"embed_dim": 8, "depths": [1], "window_size": "global", "position": "absolute", "pool": "token"}


@pytest.fixture
def weights(tmp_path):
    net = ablate.build_model(VIT | {"heads": 4}, 16, 1, 10)
    safetensors.torch.save_file(net.state_dict(), tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize("model", [VIT, {"preset": "vit_tiny_16", "embed_dim": 8, "depths": [1], "patch_size": 4}])
def test_a_vit_checkpoint_without_a_config_needs_its_heads(weights, model, monkeypatch):
    monkeypatch.setitem(ablate.study.presets.PRESETS["vit_tiny_16"], "first_heads", 2)
    section = model | {"weights": str(weights)}
    with pytest.raises(ablate.InputError, match=r"model\.heads: .*how many heads it was trained with"):
        ablate.build_model(section, 16, 1, 10)
    with pytest.raises(ablate.InputError, match="add `heads: 2`"):
        planner_for({"model": section}).candidate({})
    assert planner_for({"model": section}).candidate({"model.heads": 4}).model.heads == 4
    assert planner_for({"model": section | {"head_dim": 2}}).candidate({}).architecture.backbone.attention_heads == [4]
    (weights / "config.json").write_text(json.dumps({"num_attention_heads": 2}))
    assert planner_for({"model": section}).candidate({}).model.weights


def test_load_weights_needs_the_heads_of_another_librarys_vit():
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 4, "num_classes": 3}
    theirs, images = timm.create_model("vit_tiny_patch16_224", **sizes).eval(), torch.randn(2, 3, 16, 16)
    with pytest.raises(ablate.InputError, match="how many heads"):
        ablate.load_weights(plain := ablate.build_model(VIT, 16, 3, 3), theirs.state_dict())
    ours = ablate.load_weights(ablate.build_model(VIT | {"heads": 4}, 16, 3, 3), theirs.state_dict()).eval()
    torch.testing.assert_close(ours(images), theirs(images))
    assert ablate.load_weights(plain, plain.state_dict()) is plain


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pretrained_cfg": {"input_size": [3, 224, 224]}}, r"trained at 224 px.*default of 32.*data.image_size: 224"),
        ({"image_size": 384}, "trained at 384 px"),
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}, "trained at 224 px"),
        ({}, "No config says at what resolution"),
    ],
)
def test_a_pretrained_model_at_the_default_size_is_pointed_out(weights, config, message):
    (weights / "config.json").write_text(json.dumps(config))
    model = VIT | {"heads": 4, "weights": str(weights)}
    assert re.search(message, said_by(planner_for({"model": model}))[1])
    for chosen in ({"model": model, "data": {"image_size": 32}}, {"model": model | {"input_size": 16}}):
        assert " px" not in said_by(planner_for(chosen))[1]


class Prototypes(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.centres, self.conv = nn.Parameter(torch.randn(num_classes, 4)), nn.Conv2d(1, 4, 3)

    def forward(self, x):
        return -(self.conv(x).mean((2, 3))[:, None] - self.centres).square().sum(-1)


def scripted(num_classes):
    return torch.jit.script(nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, num_classes), nn.Softmax(1)))


def test_class_prototypes_are_the_head_and_the_layer_before_them_is_not():
    assert roles_of(ablate.build_model({"factory": Prototypes}, 4, 1, 3)).head == ("centres",)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_has_roles_and_logits_too():
    net = ablate.build_model({"factory": scripted}, 4, 1, 3)
    scales = setting_of(net, "lr_scale", optimizer="adamw", head_lr_factor=20)
    assert {name for name, scale in scales.items() if scale == 20} == {"2.weight", "2.bias"}
    assert setting_of(net, "shape", optimizer="scaled_muon")["1.weight"] == (8, 16)
    torch.testing.assert_close(net(torch.randn(2, 1, 4, 4)).exp().sum(1), torch.ones(2))
    assert ablate.build_model({"factory": scripted, "input_size": 4}, 8, 1, 3)(torch.ones(2, 1, 8, 8)).shape == (2, 3)
