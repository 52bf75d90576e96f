"""Networks that return something other than one tensor of logits, or that are random when they are scored."""

import random
import re
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn

import ablate
from ablate.console import diverted
from ablate.usercode.references import registered_reference
from tests.execution.made_up import pretend_run
from tests.studies import TINY, command, planner_for, study

Pair = namedtuple("Pair", ["aux", "logits"])


@dataclass
class Result:
    loss: None
    hidden: torch.Tensor
    logits: torch.Tensor


class Net(nn.Module):
    def __init__(self, finish, width=6):
        super().__init__()
        self.finish, self.fc, self.aux = finish, nn.Linear(width, 3), nn.Linear(16, 3)
        self.body = nn.Linear(16, width)

    def logits(self, x):
        return self.fc(self.body(x.flatten(1)))

    def forward(self, x):
        hidden = self.body(x.flatten(1))
        return self.finish(self.fc(hidden), hidden, self.aux(x.flatten(1)), self.training)


def planned(factory, **settings):
    """The candidate, and what the user was told."""
    said = []
    reference = registered_reference(factory)
    planner = planner_for({"data": {"image_size": 4}}, classes=3)
    with diverted(said.append):
        candidate = planner.candidate({"model.factory": reference} | settings)
        planner.dry_run(candidate)
    return candidate, " ".join(said)


FORMS = {
    "softmax": (lambda y, *_: y.softmax(1), "ends in a softmax"),
    "softmax by hand": (lambda y, *_: y.exp() / y.exp().sum(1, keepdim=True), "ends in a softmax"),
    "softmax in eval mode": (lambda y, h, aux, training: y if training else y.softmax(1), "ends in a softmax"),
    "softmax in a dict": (lambda y, h, *_: {"h": h, "p": y.softmax(1)}, "ends in a softmax"),
    "sigmoid": (lambda y, *_: y.sigmoid().squeeze(), "ends in a sigmoid"),
    "log-softmax": (lambda y, *_: y.log_softmax(1), ""),
    "attribute": (lambda y, h, *_: Result(None, h, y), "not used: output.hidden"),
    "dict": (lambda y, h, aux, _: {"aux": aux, "logits": y}, "not used: output.aux"),
    "named tuple": (lambda y, h, aux, _: Pair(aux, y), "not used: output.aux"),
    "features first": (lambda y, h, *_: (h, y), "not used: output[0]"),
    "probabilities second": (lambda y, *_: [y, y.softmax(1)], "not used: output[1]"),
    "aux second": (lambda y, h, aux, _: (y, aux), "not used: output[1]"),
    "aux first in training": (lambda y, h, aux, training: (aux, y) if training else y, "trained on its output[1]"),
    "squeezed": (lambda y, *_: y.squeeze(), ""),
    "a map of one pixel": (lambda y, *_: y[..., None, None], ""),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_output_gives_the_logits(form):
    finish, remark = FORMS[form]
    candidate, said = planned(lambda: Net(finish))
    assert remark in said and bool(said) == bool(remark)
    net = candidate.architecture.build()
    assert type(net) is Net and net.state_dict().keys() == Net(finish).state_dict().keys()
    for training, batch in [(True, 1), (True, 5), (False, 1), (False, 5)]:
        images = torch.randn(batch, 1, 4, 4)
        ours, theirs = net.train(training)(images).log_softmax(1), net.logits(images).log_softmax(1)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(each[0, 0], net.body.weight) for each in (ours, theirs)))


def test_features_as_wide_as_the_classes_are_not_the_logits():
    net = planned(lambda: Net(lambda y, h, *_: (h, y), width=3))[0].architecture.build()
    assert torch.equal(net(images := torch.randn(2, 1, 4, 4)), net.logits(images))


def test_two_heads_that_are_scored_together_are_trained_together():
    net = ablate.build_model({"factory": lambda: Net(lambda y, h, z, t: (y, z) if t else (y + z) / 2)}, 4, 1, 3)
    torch.testing.assert_close(net.train()(images := torch.randn(2, 1, 4, 4)), net.eval()(images))


def test_an_ambiguous_tuple_is_refused():
    with pytest.raises(ablate.InputError, match=r"both its output\[0\] and its output\[1\] may be the logits"):
        planned(lambda: Net(lambda y, h, aux, _: (aux, y)))


def test_probabilities_can_be_left_as_they_are_under_another_key():
    def make():
        return Net(lambda y, *_: y.softmax(1))

    (left, said), converted = planned(make, **{"model.output": "logits"}), planned(make)[0]
    assert left.key != converted.key and "takes its probabilities for logits" in said
    torch.testing.assert_close(left.architecture.build()(torch.randn(2, 1, 4, 4)).sum(1), torch.ones(2))


def test_a_network_that_its_caller_holds_is_left_as_it_was():
    held = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 3), nn.Softmax(1))
    held[1].requires_grad_(False)
    before, section = {name: value.clone() for name, value in held.state_dict().items()}, {"factory": lambda: held}
    assert ablate.build_model(section, 4, 1, 3).training and not held[1].weight.requires_grad
    ablate.measure(section, 4, 1, 3)
    torch.testing.assert_close(ablate.build_model(section, 4, 1, 3).state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(held(torch.randn(2, 1, 4, 4)).exp().sum(1), torch.ones(2))


@pytest.mark.parametrize(("name", "args"), [("resnet18", {}), ("googlenet", {"init_weights": False})])
def test_torchvisions_builders_get_the_classes(name, args):
    net = ablate.build_model({"factory": f"torchvision.models:{name}", "args": args}, 32, 3, 3)
    theirs, images = torchvision.models.get_model(name, num_classes=3, **args), torch.randn(2, 3, 32, 32)
    theirs.load_state_dict(net.state_dict())
    assert torch.equal(net.eval()(images), theirs.eval()(images)) and net.train()(images).shape == (2, 3)


def test_open_arguments_need_not_include_the_classes():
    net = ablate.build_model({"factory": lambda **args: Net(lambda y, *_: y, **args), "args": {"width": 2}}, 4, 1, 3)
    assert net.fc.weight.shape == (3, 2)


def test_a_model_for_colour_is_told_how_to_get_it():
    with pytest.raises(ablate.InputError, match=r"set data\.channels: 3"):
        ablate.measure({"factory": "torchvision.models:squeezenet1_1"}, 32, 1, 3)


def behind_a_head_of_zeros():
    class Hidden(nn.Linear):
        def forward(self, x):
            return super().forward(F.dropout(x.flatten(1), 0.5))

    nn.init.zeros_((net := Hidden(16, 3)).weight)
    return net


@pytest.mark.parametrize(
    ("factory", "line"),
    [
        (lambda: Net(lambda y, *_: F.dropout(y, 0.5)), r"\(test_outputs.py, line \d+: .*F.dropout\(y"),
        (lambda: Net(lambda y, *_: y.flip(1) if random.random() < 0.1 else y), ""),
        (lambda: Net(lambda y, *_: y * np.random.default_rng().random()), ""),
        (behind_a_head_of_zeros, r"F.dropout\(x.flatten"),
    ],
)
def test_a_model_that_is_random_in_eval_mode_is_refused(factory, line):
    with pytest.raises(
        ablate.InputError, match=f"model.factory: two passes over one batch differ in eval mode.*{line}"
    ):
        planned(factory)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, h, aux, training: F.dropout(y, 0.5, training),
        lambda y, h, aux, training: y * 0 if torch.rand(()) < 0.1 and training else y,
        lambda y, h, *_: (y, h + torch.randn_like(h)),
    ],
)
def test_a_draw_that_changes_no_score_is_harmless(finish):
    assert planned(lambda: Net(finish))[0].counts.random_in_eval is None


@pytest.mark.parametrize("kind", ["block", "mlp", "act"])
def test_a_plugins_part_that_is_random_in_eval_mode_is_refused(kind):
    class Noisy(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.1)

    planner = planner_for({"model": TINY})
    getattr(ablate, f"register_{kind}")("noisy")(lambda *_: Noisy())
    with pytest.raises(ablate.InputError, match=r"differ in eval mode.*F\.dropout\(x, 0\.1\)"):
        planner.candidate({f"model.{kind}": "noisy"})


MINE = """\
from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes, plain=False):
        super().__init__(nn.Conv2d(1, num_classes, 16))
        self.plain = plain

    def forward(self, x):
        scores = super().forward(x)
        return scores.flatten(1) if self.plain else {"input": x, "scores": scores.squeeze().softmax(-1)}
"""


@pytest.fixture
def mine(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    return study(images, train={"epochs": 1, "optimizer": "sgd"}) | {"model": {"factory": "mine.py:Net"}}


def test_such_a_model_trains_exports_and_predicts_as_its_plain_twin(mine, images, capsys):
    Image.fromarray(np.load(images)["val_images"][0]).save("one.png")
    answers = []
    for plain in ("false", "true"):
        ablate.run_study(mine, plain, overrides=[f"model.args.plain={plain}"], in_process=True)
        command(capsys, "export", plain, "--out", f"{plain}-model")
        net = ablate.load_model(f"{plain}-model", trust_code=True)
        answers.append(net(net.preprocess("one.png")[None]).softmax(1))
    torch.testing.assert_close(*answers, atol=1e-4, rtol=0)
    assert answers[0].max() > 0.3, "a softmax of probabilities stays under 0.232"


@pytest.mark.slow
def test_such_a_model_is_written_as_onnx(mine, capsys, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    command(capsys, "export", ablate.run_study(mine, "run", in_process=True).path, "--out", "model", "--onnx")
    images, session = torch.randn(1, 1, 16, 16), onnxruntime.InferenceSession(tmp_path / "model" / "model.onnx")
    expected = ablate.load_model("model", trust_code=True)(images).detach().numpy()
    np.testing.assert_allclose(session.run(None, {"images": images.numpy()})[0], expected, atol=1e-4)


def test_a_run_from_before_these_settings_trains_what_it_trained(mine, tmp_path):
    content, out = mine | {"ablation": {"arms": {"flip": {"train.flip": True}}, "seeds": 1}}, tmp_path / "run"
    old = pretend_run(content, out, overrides=["model.output=logits", "model.roles=declared"]).records
    for file in (out / "run.json", *out.glob("trials/*.json")):
        file.write_text(re.sub(r'"(model\.)?(output|roles)": "\w+",', "", file.read_text()))
    new = pretend_run(content, out, overrides=["ablation.seeds=2"]).records
    assert [(r.key, r.model) for r in new] == [(r.key, r.model) for r in old] * 2
    assert pretend_run(content, tmp_path / "fresh").records[0].key != old[0].key


def strict(**options):
    assert not options
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))


def test_a_factory_that_objects_to_num_classes_in_its_own_way_is_called_without():
    assert ablate.measure({"factory": strict}, 4, 1, 3).params == 51
