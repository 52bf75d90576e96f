"""`retrain --set`: a default that followed the old value follows the new one, as it would in a study file."""

import pytest

import ablate
from ablate.cli import app
from tests.execution.made_up import pretend_run
from tests.studies import write_study


class Planned(Exception):
    pass


@pytest.fixture
def retrained(images, tmp_path, monkeypatch):
    def stop(study, *_, **__):
        raise Planned(study.spec)

    def retrained(assignment, **sections):
        content = {"data": {"source": str(images), "image_size": 16}, "search": {"trials": 1}} | sections
        pretend_run(write_study(tmp_path / "study.yaml", content), tmp_path / "run")
        monkeypatch.setattr("ablate.execution.run.run_into", stop)
        options = ["--out", tmp_path / "out", "--in-process", "--set", assignment]
        with pytest.raises(Planned) as planned:
            app(["retrain", *map(str, [tmp_path / "run", *options])])
        return planned.value.args[0]

    return retrained


@pytest.mark.parametrize(
    ("optimizer", "sections", "lr", "decay"),
    [
        ("sgd", {}, 0.1, 1e-4),
        ("sgd", {"space": {"train.lr": {"choice": [0.002, 0.003]}}}, 0.1, 1e-4),
        ("sgd", {"train": {"lr": 0.03}}, 0.03, 1e-4),
        ("Scaled-Muon", {"space": {"train.lr": {"choice": [0.002]}}}, 0.002, 0.1),
    ],
)
def test_another_optimiser_brings_its_own_rate_unless_the_file_fixed_one(retrained, optimizer, sections, lr, decay):
    train = retrained(f"train.optimizer={optimizer}", **sections).train
    assert (train.lr, train.weight_decay) == (lr, decay)


def test_weights_bring_the_fine_tuning_recipe_and_their_normalisation(retrained, tmp_path):
    spec = retrained(f"model.weights={tmp_path}/last.pth")
    assert (spec.train.optimizer, spec.train.lr, spec.train.head_lr_factor) == ("adamw", 3e-4, 20)
    assert spec.model.normalise == "auto"


def test_without_pretrained_no_weights_are_left(retrained, monkeypatch):
    state = ablate.build_model({"timm": "test_resnet"}).state_dict()
    monkeypatch.setattr("ablate.models.pretrained.config.read_weights", lambda *_, **__: state)
    monkeypatch.setattr("ablate.models.pretrained.config.weights_digest", lambda _: "digest")
    spec = retrained("model.pretrained=false", model={"timm": "test_resnet", "pretrained": True})
    assert (spec.model.weights, spec.train.optimizer, spec.train.head_lr_factor) == (None, "scaled_muon", 1)


@pytest.mark.parametrize(
    ("assignment", "model", "expected"),
    [
        ("model.depths=[1,1,1]", {}, {"heads": (2, 4, 8)}),
        ("model.depths=[1,1]", {"heads": 3}, {"heads": 3}),
        ("model.preset=swin_tiny", {"mlp_ratio": 2}, {"embed_dim": 96, "heads": (3, 6, 12, 24), "mlp_ratio": 2}),
        ("model.pool=token", {"depths": [1], "window_size": "global"}, {"embed_norm": False, "norm_eps": 1e-6}),
    ],
)
def test_a_models_derived_settings_follow_too(retrained, assignment, model, expected):
    found = retrained(assignment, model=model).model
    assert {key: getattr(found, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("assignment", "train", "crop"),
    [
        ("train.epochs=9", {}, None),
        ("train.epochs=9", {"augment": "light"}, "pad"),
        ("train.augment=none", {"augment": "light"}, None),
    ],
)
def test_auto_and_a_new_level_set_the_augmentation_anew(retrained, assignment, train, crop):
    found = retrained(assignment, train=train).train
    assert (found.crop if "crop" in found.model_fields_set else None) == crop


@pytest.mark.parametrize(("assignment", "lr", "args"), [("epochs=9", 0.002, {"eps": 0.1}), ("optimizer=sgd", 0.1, {})])
def test_an_optimisers_arguments_and_rate_go_only_with_it(retrained, assignment, lr, args):
    train = {"optimizer": "adabelief", "optimizer_args": {"eps": 0.1}}
    found = retrained(f"train.{assignment}", train=train, space={"train.lr": {"choice": [0.002]}}).train
    assert (found.lr, found.optimizer_args) == (lr, args)
