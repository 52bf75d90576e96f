"""Defaults that follow the optimiser and fine-tuning, and runs that keep theirs."""

import shutil

import pytest

from ablate.plan.loading import load_study
from ablate.study.recipes import FINE_TUNING, FROM_SCRATCH, RECIPES, recipe_defaults
from ablate.study.train import OPTIMIZERS, TrainSpec
from tests.execution.made_up import pretend_run
from tests.studies import ROOT, TINY, records, write_study

KEYS = ("optimizer", "lr", "weight_decay", "head_lr_factor")


def recipe_of(changes=None, **sections):
    return load_study(sections).configure(changes or {})[1].model_dump(include=set(KEYS))


def entry(table, optimizer):
    return {"optimizer": optimizer, "head_lr_factor": 1} | table[optimizer]


@pytest.fixture
def change_the_tables(monkeypatch):
    def change():
        monkeypatch.setitem(FROM_SCRATCH, "optimizer", "lion")
        for name in OPTIMIZERS:
            monkeypatch.setitem(FROM_SCRATCH, name, {"lr": 0.123, "weight_decay": 0.456})

    return change


def test_the_fields_show_the_default_optimisers_defaults():
    assert TrainSpec().model_dump(include=set(KEYS)) == recipe_of() == entry(FROM_SCRATCH, "scaled_muon")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimiser_brings_its_own_rate_and_decay(optimizer):
    expected = entry(FROM_SCRATCH, optimizer)
    assert recipe_of(train={"optimizer": optimizer.upper()}) == recipe_of({"train.optimizer": optimizer}) == expected
    assert FINE_TUNING[optimizer]["lr"] < FROM_SCRATCH[optimizer]["lr"]


def test_what_the_file_sets_wins():
    assert recipe_of({"train.optimizer": "sgd"}, train={"lr": 0.7}) == entry(FROM_SCRATCH, "sgd") | {"lr": 0.7}
    assert recipe_of(train={"weight_decay": 0})["weight_decay"] == 0


def test_pretrained_weights_bring_the_fine_tuning_recipe():
    expected = entry(FINE_TUNING, FINE_TUNING["optimizer"])
    assert recipe_of({"model.weights": "timm/a"}) == recipe_defaults(RECIPES, {"pretrained": True}, {}) == expected
    assert recipe_of(model={"weights": "timm/a"}, train={"optimizer": "sgd"}) == entry(FINE_TUNING, "sgd")
    assert recipe_of({"model.weights": None}, model={"weights": "timm/a"}) == recipe_of()


def test_the_manual_lists_the_tables():
    rows = [line.split("|")[1:-1] for line in (ROOT / "docs" / "training.md").read_text("utf-8").splitlines()]
    listed = {row[0].strip(" `"): row[1:6] for row in rows if len(row) == 7}
    for name in OPTIMIZERS:
        assert list(map(float, listed[name])) == [*FROM_SCRATCH[name].values(), *FINE_TUNING[name].values()], name


def test_a_run_keeps_the_tables_that_it_began_with(images, tmp_path, change_the_tables):
    def launch(out, **arms):
        content = {"data": {"source": str(images), "image_size": 16}, "model": TINY}
        content["ablation"] = {"arms": {"base": {}, "wide": {"model.embed_dim": 16}} | arms, "seeds": 1}
        trials = pretend_run(write_study(tmp_path / "study.yaml", content), tmp_path / out).records
        return [{key: record.train[key] for key in KEYS} for record in trials]

    default, sgd = entry(FROM_SCRATCH, "scaled_muon"), entry(FROM_SCRATCH, "sgd")
    assert launch("run") == [default] * 2
    change_the_tables()
    assert launch("run", deep={"model.depths": [4]}, sgd={"train.optimizer": "sgd"}) == [default] * 3 + [sgd]
    assert launch("new") == [{"optimizer": "lion", "lr": 0.123, "weight_decay": 0.456, "head_lr_factor": 1}] * 2


def test_a_run_of_the_first_release_keeps_its_recipe(images, tmp_path, change_the_tables):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "format-1" / "run", tmp_path / "run")
    old = records(folder)
    change_the_tables()
    changes = [f"data.source={images}", "space.train.optimizer={choice: [adamw, lamb]}", "search.trials=4"]
    new = pretend_run(folder / "study.yaml", folder, overrides=[*changes, "search.sampler=random"]).records[len(old) :]
    assert "lamb" in {record.train["optimizer"] for record in new}
    for record in new:
        assert TrainSpec(**record.train | {"optimizer": "adamw"}) == TrainSpec(**old[0].train)
        assert record.model["init"] == "conv_default"
    assert (old[0].train["weight_decay"], old[0].train["lamb_clip"]) == (0.05, 1)


@pytest.mark.parametrize(("typed", "read"), [("Backbone", "backbone"), (["Backbone"], ("Backbone",))])
def test_the_word_backbone_has_any_case_and_a_layers_name_has_its_own(typed, read):
    assert TrainSpec(freeze=typed).freeze == read
