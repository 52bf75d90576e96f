"""Each fold of each seed is a trial, in a search, an ablation and a confirmation."""

import json
from statistics import fmean

import numpy as np
import pytest

import ablate
from ablate.analysis.trials import in_study
from ablate.cli import main
from ablate.errors import RunFailed
from ablate.execution.events import Event
from ablate.execution.workers.inline import InlineExecutor
from tests.execution.made_up import confirm_on, ends, learning, pretend_run, run_on, run_through_halts
from tests.studies import command, study, without_timings, write_study

WIDTHS = {"model.embed_dim": {"choice": [4, 6, 8, 10, 12, 14, 16]}}
ARMS = {"arms": {"mlp": {}, "pooling": {"model.block": "pooling"}}, "seeds": 2}


def by_fold(record, resources):
    """The first fold alone would prefer the narrowest model, and the mean prefers the widest."""
    width = record.model["embed_dim"] / 100
    return learning(record, 0.6 + (-width if record.fold == 0 else width))


def test_a_search_trains_every_fold_and_goes_by_their_mean(images, tmp_path):
    pretend_run(study(images, data={"folds": 3}, space=WIDTHS, search={"trials": 5}), tmp_path, by_fold)
    run = ablate.load_run(tmp_path)
    assert len(run.trials) == 15 and set(run.trials.groupby("model.embed_dim")["fold"].apply(frozenset)) == {
        frozenset(range(3))
    }
    means = run.trials.groupby("flops")["score"].mean()
    assert run.table.set_index("flops")["score"].to_dict() == pytest.approx(means.to_dict())


@pytest.mark.parametrize(
    "design",
    [
        {"ablation": ARMS | {"tune": [0.01, 0.02]}},
        {"space": WIDTHS, "search": {"budget": 150}, "train": {"epochs": 9}},
        {"space": WIDTHS, "search": {"sampler": "tpe", "trials": 4}},
    ],
    ids=["tuned ablation", "pausing search", "tpe"],
)
def test_halts_lose_no_fold_and_train_no_epoch_twice(images, tmp_path, design):
    content = study(images, data={"folds": 3}, **design)
    snapshot, halts, trained = run_through_halts(content, tmp_path, by_fold, chance=0.2, seed=1)
    assert halts > 1 and set(trained.values()) == {1}
    assert len({record.identity for record in snapshot.records}) == len(snapshot.records)
    for record in in_study(snapshot):
        assert [part.fold for part in record.parts] == [0, 1, 2]
        statuses = {part.status for part in record.parts}  # after a halt, a paused model may have a complete fold
        assert statuses == {"complete"} or (statuses - {"complete"} == {"paused"} and record.status == "paused")


def test_one_failed_fold_fails_its_seed_and_is_the_only_one_retried(images, tmp_path):
    def flaky(record, resources):
        started.append(record.trial)
        return ends(record, "crashed", "boom") if record.trial == 4 and is_broken else by_fold(record, resources)

    started, is_broken = [], True
    content = study(images, data={"folds": 3}, ablation=ARMS, resources={"retries": 0})
    with pytest.raises(RunFailed, match="fold 1: boom"):
        pretend_run(content, tmp_path, flaky)
    started, is_broken = [], False
    snapshot = pretend_run(content, tmp_path, flaky, retry_failed=True)
    assert started == [4] and [record.status for record in in_study(snapshot)] == ["complete"] * 4


@pytest.mark.parametrize(("folds", "at_once"), [(3, 1), (2, 2)])
def test_a_time_limit_between_the_first_models_folds_is_no_failure(images, tmp_path, capsys, folds, at_once):
    content = study(images, data={"folds": folds}, space=WIDTHS, search={"trials": 1})
    assert len(pretend_run(content, tmp_path, at_once=at_once, overrides=["search.time_limit=1e-9"]).records) == 1
    assert "The time limit is reached" in capsys.readouterr().err
    assert [record.status for record in pretend_run(content, tmp_path).records] == ["complete"] * folds


def test_a_model_with_a_diverged_fold_has_spent_the_time_of_the_others(images, tmp_path):
    def unstable(record, resources):
        return [Event(record.trial, "diverged", [], "NaN")] if record.trial == 1 else by_fold(record, resources)

    content = study(images, data={"folds": 3}, space=WIDTHS, search={"trials": 2, "early_stopping": False})
    assert [record.seconds for record in in_study(pretend_run(content, tmp_path, unstable))] == [4, 6]


def test_folds_are_stopped_together(images, tmp_path, monkeypatch):
    monkeypatch.setattr("ablate.schedulers.search.MOST_PAUSED", 1)
    content = study(images, data={"folds": 2}, space=WIDTHS, search={"budget": 70}, train={"epochs": 9})
    statuses = [{part.status for part in record.parts} for record in in_study(pretend_run(content, tmp_path, by_fold))]
    assert {"stopped"} in statuses and all(len(each) == 1 for each in statuses)


@pytest.fixture(scope="module")
def real(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    (folder / "shifts.py").write_text(
        "from PIL import ImageOps\n\ndef invert(image):\n    return ImageOps.invert(image)\n"
    )
    file = write_study(folder / "s.yaml", study(images, data={"folds": 3}, ablation=ARMS))
    run_on(InlineExecutor(2), file, folder / "run")
    return file, folder / "run"


def test_real_folds_hold_out_each_image_once_and_score_it(real, tmp_path):
    run = ablate.load_run(real[1])
    trials = run.trials.query("arm == 'pooling' and seed == 1")
    frames = [run.predictions(trial) for trial in trials["trial"]]
    paths = [path for frame in frames for path in frame["path"]]
    assert len(paths) == len(set(paths)) == 400 + 106
    assert [frame["correct"].mean() for frame in frames] == pytest.approx(trials["accuracy"].tolist())
    assert run.table.set_index("arm")["mean"].to_dict() == pytest.approx(
        run.trials.groupby("arm")["score"].mean().to_dict()
    )
    run_on(InlineExecutor(), real[0], tmp_path)
    assert without_timings(tmp_path) == without_timings(real[1])


def test_an_export_is_one_folds_model_with_its_own_statistics_and_retraining_uses_all(real, tmp_path, capsys):
    run = ablate.load_run(real[1])
    with pytest.raises(SystemExit):
        main(["export", str(real[1]), "--trial", "2", "--out", str(tmp_path / "model")])
    assert "This is the model of fold 2" in capsys.readouterr().err
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    assert config["preprocessing"]["mean"] == run.snapshot.manifest.data.folds[2].mean
    assert config["origin"]["score"] == run.trials["score"][2]

    command(capsys, "retrain", real[1], "--out", tmp_path / "final", "--in-process", "--set", "train.epochs=1")
    data = ablate.load_run(tmp_path / "final").snapshot.manifest.data
    assert (data.train_images, data.folds) == (506, [])


def test_a_test_set_that_is_added_is_scored_by_the_same_weights(real, images, tmp_path):
    file, out = real[0].with_name("tested.yaml"), tmp_path / "run"
    content = study(images, data={"folds": 2}, train={"epochs": 1}, ablation=ARMS | {"seeds": 1})
    run_on(InlineExecutor(), write_study(file, content), out)
    before = in_study(confirm_on(InlineExecutor(), out, 1), "confirm")
    content["data"]["tests"] = {"inverted": "shifts.py:invert", "same": str(images)}
    run_on(InlineExecutor(), write_study(file, content), out)
    snapshot = confirm_on(InlineExecutor(), out, 1)
    after, names = in_study(snapshot, "confirm"), snapshot.manifest.other_tests
    assert [(r.trial, r.test_scores) for r in after] == [(r.trial, r.test_scores) for r in before]
    for record in after:
        assert record.test_accuracy == fmean(part.test_accuracy for part in record.parts)
        assert record.other_test_scores[names["same"]] == record.test_scores
        assert record.other_test_scores[names["inverted"]]["accuracy"] < record.test_accuracy
    assert confirm_on(InlineExecutor(), out, 1).records == snapshot.records
    evaluated = ablate.load_run(out).evaluate(images)
    assert len(evaluated) == 2 and np.isfinite(evaluated.select_dtypes("number").iloc[:, 0]).all()
