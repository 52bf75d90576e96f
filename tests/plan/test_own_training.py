"""The user's training code and a teacher in a study: checked first, factors like any other, and guarded."""

import shutil

import pytest

import ablate
from ablate.execution.workers.inline import InlineExecutor
from tests.execution.made_up import confirm_on, pretend_run
from tests.studies import ROOT, TINY, command, planner_for, records, study, write_study

FAULTY = """\
import collections, torch

def wrong_shape(logits, targets):
    return logits @ logits

def per_image(logits, targets):
    return logits.sum(1)

def shrinks(images):
    return images[..., :8]

def misspelt(images):
    return images.flipp(3)

class Unsaveable(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["seen"] = collections.deque()

def normalises(images):
    return (images - 0.45) / 0.25
"""
OBJECTS = """\
import dataclasses, torch
from torchvision import transforms

WEIGHTS = torch.linspace(1, 7, 10)
weighted = torch.nn.CrossEntropyLoss(WEIGHTS)
flips = transforms.Compose([transforms.RandomHorizontalFlip(0.25)])

def wrapped(logits, targets):
    return weighted(logits, targets)

@dataclasses.dataclass
class Scaled:
    scale: float

    def __call__(self, logits, targets):
        return weighted(self.scale * logits, targets)

scaled = Scaled(1.5)

class Net(torch.nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(torch.nn.Flatten())
        self.backbone, self.neck = torch.nn.Linear(256, 8), torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, num_classes)
"""


@pytest.fixture
def project(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests" / "training" / "methods.py", tmp_path / "mine.py")
    (tmp_path / "faulty.py").write_text(FAULTY)
    (tmp_path / "objects.py").write_text(OBJECTS)
    return lambda **sections: write_study(tmp_path / "study.yaml", study(images, **sections))


@pytest.mark.parametrize(
    ("train", "said"),
    [
        ({"loss": "faulty.py:wrong_shape"}, "(faulty.py, line 4: return logits @ logits)"),
        ({"loss": "faulty.py:per_image"}, "train.loss: it must return the batch's mean loss"),
        ({"loss": "mine.py:focl"}, "did you mean focal?"),
        ({"loss": "torch.nn:PReLU"}, "train.loss: it has parameters"),
        ({"loss": "torch.nn:NLLLoss", "mixup": 0.2}, "the targets are probabilities"),
        ({"augment": "faulty.py:shrinks"}, "train.augment: it must return floats of its images' shape"),
        ({"augment": "faulty.py:misspelt"}, "(faulty.py, line 13: return images.flipp(3))"),
        ({"loss": "torch.nn:NLLLoss"}, "apply log_softmax"),
        ({"augment": "faulty.py:normalises"}, "train.augment: it seems to normalise"),
        ({"optimizer": "adamw", "optimizer_args": {"momentum": 0.5}}, "would ignore `momentum`"),
        ({"optimizer": "sgd", "optimizer_args": {"betas": [0.5, 0.9]}}, "would ignore `betas`"),
        ({"freeze": ["backbone"]}, "without a list"),
        ({"augment": "lihgt"}, "did you mean light?"),
        ({"optimizer": "adamww"}, "did you mean adamw?"),
        ({"optimizer": "torch.optim:LBFGS"}, "train.optimizer: "),
        ({"optimizer": "faulty.py:Unsaveable"}, "a checkpoint cannot hold its state"),
        ({"optimizer": "adamw", "optimizer_args": {"beta": 1}}, "train.optimizer_args: TypeError"),
        ({"optimizer_args": {"momentum": 0.5}}, "scaled_muon takes none"),
        ({"optimizer_args": {"lr": 0.5}}, "train.lr"),
        ({"freeze": ["stage.0"]}, "'stage.0' matches no parameter; did you mean stages.0?"),
        ({"freeze": "*"}, "leaves no parameter to train"),
        ({"teacher": "absent"}, "absent is not an export"),
        ({"ema": 1}, "train.ema: must be less than 1"),
    ],
)
def test_a_fault_is_found_before_training(project, tmp_path, train, said):
    with pytest.raises(ablate.InputError, match=r"study.yaml:\d+: train\.") as error:
        pretend_run(project(train=train), tmp_path / "run")
    assert said in str(error.value) and not (tmp_path / "run").exists()


def test_each_value_of_a_search_is_tried_first(project, tmp_path):
    space = {"train.loss": {"choice": ["cross_entropy", "faulty.py:per_image"]}, "train.lr": {"low": 0.1, "high": 1}}
    with pytest.raises(ablate.InputError, match="mean loss"):
        pretend_run(project(space=space), tmp_path / "run")


def test_an_optimisers_arguments_vary_and_stay_with_it(project, tmp_path):
    arms = {"light": {"train.optimizer_args.momentum": 0.1}, "muon": {"train.optimizer": "scaled_muon"}}
    content = project(
        train={"optimizer": "torch.optim:SGD", "optimizer_args": {"momentum": 0.5}}, ablation={"arms": arms}
    )
    found = {record.arm: record.train["optimizer_args"] for record in pretend_run(content, tmp_path / "run").records}
    assert found == {"baseline": {"momentum": 0.5}, "light": {"momentum": 0.1}, "muon": {}}


@pytest.mark.parametrize(
    ("key", "reference", "old", "new", "name"),
    [
        ("loss", "mine.py:focal", "** 2", "** 3", "focal"),
        ("augment", "mine.py:noise", "0.1 *", "0.2 *", "noise"),
        ("optimizer", "mine.py:SignMomentum", "0.25", "1", "SignMomentum"),
        ("loss", "objects.py:weighted", "1, 7", "1, 8", "WEIGHTS"),
        ("loss", "objects.py:wrapped", "1, 7", "1, 8", "WEIGHTS"),
        ("loss", "objects.py:scaled", "1.5", "2", "scale"),
        ("augment", "objects.py:flips", "0.25", "0.5", "flips"),
    ],
)
def test_an_edit_is_refused_and_a_comment_is_not(project, tmp_path, key, reference, old, new, name):
    content = project(ablation={"arms": {"own": {f"train.{key}": reference}}})
    file = tmp_path / reference.partition(":")[0]
    pretend_run(content, tmp_path / "run")
    file.write_text(f"# a comment\n{file.read_text()}")
    pretend_run(content, tmp_path / "run")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ablate.InputError, match=rf"the arm own has changed: .*{name}.*\(in train.{key}\)"):
        pretend_run(content, tmp_path / "run")


def test_a_loss_for_probabilities_is_refused_with_any_number_of_classes(project):
    content = {"model": TINY, "train": {"loss": "timm.loss:SoftTargetCrossEntropy"}}
    for classes in (4, 5):
        planner = planner_for(content, classes=classes)
        with pytest.raises(ablate.InputError, match=r"train.loss"):
            planner.dry_run(planner.candidate({}))


def test_freezing_more_than_a_layer_called_backbone_is_said(project, capsys):
    for freeze, is_said in [("backbone", True), (["backbone"], False)]:
        content = {"data": {"image_size": 16}, "model": {"factory": "objects.py:Net"}, "train": {"freeze": freeze}}
        planner = planner_for(content)
        planner.dry_run(planner.candidate({}))
        assert ("also freezes neck" in capsys.readouterr().err) == is_said


@pytest.mark.parametrize(("decay", "is_said"), [(0.999, True), (0.8, False)])
def test_an_average_over_most_of_the_run_is_warned_of(project, tmp_path, capsys, decay, is_said):
    pretend_run(project(train={"ema": decay}), tmp_path / "run")
    assert ("barely trained" in capsys.readouterr().err) == is_said


def test_a_teachers_weight_is_no_factor_without_a_teacher(project, tmp_path):
    with pytest.raises(ablate.InputError, match=r"changes nothing without train.teacher"):
        pretend_run(project(ablation={"arms": {"more": {"train.teacher_weight": 0.9}}}), tmp_path / "run")


def test_a_teacher_that_may_have_seen_the_validation_images_is_warned_of(project, tmp_path, capsys):
    ablate.run_study(project(train={"epochs": 1}), "run", in_process=True).export("exported")
    for at, (data, said) in enumerate([({}, None), ({"folds": 2}, "validate on every"), ({"fraction": 0.5}, "other")]):
        capsys.readouterr()
        pretend_run(project(data=data, train={"teacher": "exported"}), tmp_path / f"taught-{at}")
        warnings = [line for line in capsys.readouterr().err.splitlines() if "may score too high" in line]
        assert [said in line for line in warnings] == ([True] if said else [])


def test_a_factory_that_loads_its_own_weights_is_fine_tuned_with_their_normalisation(project, tmp_path):
    (tmp_path / "nets.py").write_text(
        "import timm, torch\ndef wrapped(num_classes):\n"
        "    return torch.nn.Sequential(timm.create_model('test_resnet', num_classes=num_classes, in_chans=1))"
    )
    for factory, mean in [("nets.py:wrapped", 0.5), ("mine.py:TwoHeads", 0.449)]:
        found = planner_for({"data": {"image_size": 16}, "model": {"factory": factory, "pretrained": True}}).candidate(
            {}
        )
        assert (found.train.optimizer, found.train.lr, found.train.head_lr_factor) == ("adamw", 3e-4, 20)
        assert found.model.normalise["mean"] == pytest.approx([mean]) and found.model.weights is None


def test_a_runs_best_model_teaches_and_its_export_runs_no_code_unasked(project, tmp_path, capsys):
    arms = {"big": {"model.factory": "mine.py:TwoHeads", "train.lr": 0.02, "train.ema": 0.5}}
    content = project(
        train={"lr": 1e-6, "loss": "mine.py:focal", "batch_size": 64}, ablation={"arms": arms, "seeds": 2}
    )
    ablate.run_study(content, "run", in_process=True)
    small, *_, best = sorted(records("run"), key=lambda record: (record.arm == "big", record.accuracy))
    options = ["--trial", small.trial, "--in-process", "--set", "train.teacher=best", "--set", "train.epochs=1"]
    assert command(capsys, "retrain", "run", "--out", "small", *options).strip() == str(tmp_path / "small")
    (student,), teacher = records("small"), tmp_path / "run" / f"teacher-{best.trial:03d}"
    assert student.train["teacher"] == str(teacher) and student.train["label_smoothing"] == 0
    assert ablate.load_model("small").classes and not list((tmp_path / "small").glob("*.py"))

    shutil.copytree(teacher, "exported")
    (tmp_path / "exported" / "mine.py").write_text("raise SystemExit('it was run')")
    with pytest.raises(ablate.InputError, match=r"no code is run unasked; name that code in train.teacher_factory"):
        pretend_run(project(train={"teacher": "exported"}), tmp_path / "taught")
    train = {"teacher": "exported", "teacher_factory": "mine.py:TwoHeads", "augment": "mine.py:noise", "epochs": 1}
    pretend_run(content := project(train=train), tmp_path / "taught")
    assert [r.status for r in confirm_on(InlineExecutor(), tmp_path / "taught", 2).records] == ["complete"] * 3
    other = next(r for r in records("run") if r.arm == "big" and r.trial != best.trial)
    shutil.rmtree("exported")
    command(capsys, "export", "run", "--trial", other.trial, "--out", "exported")
    with pytest.raises(ablate.InputError, match=r"train.teacher: exported has changed"):
        pretend_run(content, tmp_path / "taught")
    with pytest.raises(ablate.InputError, match=r"train.teacher: its classes"):
        planner_for({"model": TINY, "train": {"teacher": "exported"}}, classes=3).candidate({})
