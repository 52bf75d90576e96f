"""A run answers its present study file, whatever was edited since it last ran."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ablate
from ablate.errors import InputError, RunFailed
from ablate.execution.workers.inline import InlineExecutor
from tests.execution.made_up import MadeUp, by_size, confirm_on, ends, halting_in, learning, pretend_run, run_on
from tests.studies import command, files_of, records, study, without_timings, write_study

WIDTHS = {"model.embed_dim": {"choice": [8, 12, 16, 24]}}
BLOCKS = {"model.block": {"choice": ["spatial_mlp", "pooling"]}}


def test_another_study_file_of_the_same_name_is_refused_while_the_first_exists(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, width in (("a", 8), ("b", 12)):
        Path(name).mkdir()
        write_study(Path(name, "study.yaml"), study(images, space={"model.embed_dim": {"choice": [width]}}))
    pretend_run("a/study.yaml", None)
    before = files_of(tmp_path / "runs")
    with pytest.raises(InputError, match=r"run of \S+a/study\.yaml, and \S+b/study\.yaml is another"):
        pretend_run("b/study.yaml", None)
    assert files_of(tmp_path / "runs") == before
    pretend_run("runs/study/study.yaml", None)
    with pytest.raises(InputError, match=r"a/study\.yaml"):  # its own copy does not take the run from its file
        pretend_run("b/study.yaml", None)
    Path("a/study.yaml").unlink()
    pretend_run("b/study.yaml", None)
    assert ablate.load_run("runs/study").front["model.embed_dim"].tolist() == [12]


def test_a_project_that_was_copied_whole_goes_on_with_its_own_run(images, tmp_path, monkeypatch):
    (tmp_path / "one").mkdir()
    monkeypatch.chdir(write_study(tmp_path / "one" / "study.yaml", study(images)).parent)
    old = pretend_run("study.yaml", None).records
    monkeypatch.chdir(shutil.copytree(tmp_path / "one", tmp_path / "two"))
    assert pretend_run("study.yaml", None).records == old


@pytest.mark.parametrize("edit", ["search.max_flops=45k", "space.model.embed_dim={choice: [8, 12]}"])
def test_trials_outside_the_file_leave_the_front_and_the_count_and_return_with_it(images, edit, tmp_path):
    content = study(images, space=WIDTHS, search={"trials": 4})
    old, whole = pretend_run(content, tmp_path).records, ablate.load_run(tmp_path).trials
    pretend_run(content, tmp_path, overrides=[edit])
    run = ablate.load_run(tmp_path)
    for table in (run.trials, run.front, run.table, pd.read_csv(tmp_path / "trials.csv")):
        assert sorted(table["model.embed_dim"]) == [8, 12]
    assert len(run.optuna_study.trials) == 2
    assert {r.model["embed_dim"] for r in confirm_on(MadeUp(), tmp_path, 1).records if r.phase == "confirm"} == {8, 12}
    assert pretend_run(content, tmp_path).records[:4] == old
    assert ablate.load_run(tmp_path).trials.equals(whole)


def test_trials_outside_the_file_use_none_of_its_budget(images, tmp_path):
    content = study(images, space={"train.epochs": {"choice": [2]}} | WIDTHS, search={"trials": 2})
    pretend_run(content, tmp_path)
    assert len(pretend_run(content, tmp_path, overrides=["space.train.epochs={choice: [3]}"]).records) == 4
    assert ablate.load_run(tmp_path).trials["epochs"].tolist() == [3, 3]


def test_a_model_that_the_space_holds_under_another_value_is_kept_and_shown_with_it(images, tmp_path):
    old = pretend_run(study(images, space={"model.window_size": {"choice": [8]}}), tmp_path).records
    assert pretend_run(study(images, space={"model.window_size": {"choice": [16]}}), tmp_path).records == old
    assert ablate.load_run(tmp_path).trials["model.window_size"].tolist() == [16]


@pytest.mark.parametrize("edit", ["model.block=pooling", "ablation.match=params", "ablation.tune=[0.001, 0.002]"])
def test_the_trials_of_an_edited_ablation_agree_with_its_table(images, edit, tmp_path):
    def behaviour(record, resources):
        return learning(record, 0.5 + record.params / 1e4 + record.train["lr"] + record.seed % 7 / 1000)

    content = study(images, model={"window_size": 4}, space=BLOCKS, ablation={"seeds": 3})
    pretend_run(content, tmp_path, behaviour)
    pretend_run(content, tmp_path, behaviour, overrides=[edit])
    run = ablate.load_run(tmp_path)
    for trials in (run.trials, pd.read_csv(tmp_path / "trials.csv")):
        compared = ablate.compare(trials, "baseline")
        assert compared[["arm", "n"]].values.tolist() == [[arm, 3] for arm in run.table["arm"]]
        assert compared["difference"].tolist() == pytest.approx(run.table["difference"].tolist())


def test_every_seed_with_a_result_counts_when_seeds_is_lowered(images, tmp_path):
    def behaviour(record, resources):
        outcome = {4: "diverged", 5: "crashed"}.get(record.seed)
        return ends(record, outcome) if outcome else by_size(record, resources)

    with pytest.raises(RunFailed, match="no comparison"):
        pretend_run(study(images, space=BLOCKS, ablation={"seeds": 6}), tmp_path, behaviour)
    pretend_run(study(images, space=BLOCKS, ablation={"seeds": 3}), tmp_path, behaviour)
    assert ablate.load_run(tmp_path).table[["n", "diverged", "unfinished"]].values.tolist() == [[4, 1, 0]] * 2


def test_an_interrupted_arm_that_is_deleted_is_not_trained(images, tmp_path):
    arms = {"kept": {"model.mlp_ratio": 1}, "gone": {"model.mlp_ratio": 2}}
    with pytest.raises(RunFailed):
        pretend_run(study(images, ablation={"arms": arms, "seeds": 1}), tmp_path, halting_in(2))
    stopped = records(tmp_path)[2]
    assert (
        pretend_run(study(images, ablation={"arms": {"kept": arms["kept"]}, "seeds": 1}), tmp_path).records[2]
        == stopped
    )
    assert ablate.load_run(tmp_path).trials[["arm", "status"]].values.tolist() == [
        ["baseline", "complete"],
        ["kept", "complete"],
    ]


def test_the_other_arms_keep_their_results_while_a_new_one_is_tuned(images, tmp_path):
    content = study(images, space=BLOCKS, ablation={"seeds": 2, "tune": [0.01, 0.02]})
    pretend_run(content, tmp_path)
    with pytest.raises(RunFailed):
        pretend_run(content, tmp_path, halting_in(8), overrides=["space.model.block={choice: [pooling, identity]}"])
    table = ablate.load_run(tmp_path).table
    assert table["n"].tolist() == [2, 2, 0] and "still being tuned" in table["note"][2]


def test_an_arm_whose_tuning_crashed_has_no_verdict_until_it_has_run(images, tmp_path):
    def crashing(record, resources):
        broken = record.model["block"] == "pooling" and record.train["lr"] == 0.02
        return ends(record, "crashed", "boom") if broken else sound(record, resources)

    def sound(record, resources):
        return learning(record, 0.5 + 10 * record.train["lr"] + record.seed % 7 / 1000)

    content = study(images, space=BLOCKS, ablation={"seeds": 3, "tune": [0.01, 0.02]})
    with pytest.raises(RunFailed, match="no comparison"):
        pretend_run(content, tmp_path, crashing)
    baseline, pooling = ablate.load_run(tmp_path).table.itertuples()
    assert (baseline.n, pooling.n, pooling.verdict) == (3, 0, "no verdict")
    assert "failed (boom); run again with --retry-failed" in pooling.note
    pretend_run(content, tmp_path, sound, retry_failed=True)
    assert ablate.load_run(tmp_path).table[["n", "tuned_lr"]].values.tolist() == [[3, 0.02]] * 2


def test_deleting_a_key_is_a_change_although_its_default_follows_a_factor(images, tmp_path):
    content = study(images, model={"heads": 4, "embed_norm": False}, space={"model.depths": {"choice": [[1], [2]]}})
    pretend_run(content, tmp_path)
    content["model"] = {key: value for key, value in content["model"].items() if key not in ("heads", "embed_norm")}
    with pytest.raises(InputError, match=r"(?s)model\.heads: was 4, now \[2\].*model\.embed_norm: was false"):
        pretend_run(content, tmp_path)


def test_a_key_that_only_follows_a_factor_is_no_change(images, tmp_path):
    content = {"data": study(images)["data"], "space": {"model.depths": {"choice": [[1], [1, 1]]}}}
    old = pretend_run(content, tmp_path).records
    assert pretend_run(content | {"model": {"depths": [1]}}, tmp_path).records == old


def test_the_record_of_an_arm_says_what_was_built(images, tmp_path):
    space = {"model.preset": {"choice": ["swin_tiny", "swin_base"]}, "model.embed_dim": {"choice": [24]}}
    content = {"data": study(images)["data"], "model": {"preset": "swin_tiny", "depths": [1]}, "space": space}
    built = [
        record.stages[0]["width"] for record in pretend_run(content | {"ablation": {"seeds": 1}}, tmp_path).records
    ]
    run = ablate.load_run(tmp_path)
    assert built == run.trials["model.embed_dim"].tolist() == run.table["model.embed_dim"].tolist() == [96, 128, 24]


def test_scores_on_two_test_splits_are_never_pooled(images, tmp_path):
    arrays, file, out = dict(np.load(images)), tmp_path / "images.npz", tmp_path / "run"

    def confirmed(seeds, **changes):
        np.savez(file, **{name: array for name, array in (arrays | changes).items() if array is not None})
        confirm_on(InlineExecutor(), out, seeds)
        return tuple(ablate.load_run(out).table.loc[0, ["confirm_n", "test_mean"]])

    np.savez(file, **arrays)
    run_on(InlineExecutor(), study(file), out)
    seeds, score = confirmed(1, test_images=None, test_labels=None)
    assert seeds == 1 and np.isnan(score)
    first = confirmed(1)
    assert first == (1, records(out)[2].test_accuracy)
    assert confirmed(2, test_labels=(arrays["test_labels"] + 1) % 10) == pytest.approx(
        (2, np.mean([record.test_accuracy for record in records(out)[3:]]))
    )
    assert confirmed(1) == first and len(records(out)) == 5


class Interrupting(InlineExecutor):
    def poll(self):
        if (event := super().poll()) and len(event.curve) == 2:
            raise KeyboardInterrupt
        return event


def test_copies_of_a_run_keep_their_own_checkpoints_and_a_moved_one_leaves_none_behind(images, tmp_path):
    content = study(
        images, train={"epochs": 4}, resources={"storage": str(tmp_path / "shared"), "checkpoint_every": 1e-6}
    )
    with pytest.raises(KeyboardInterrupt):
        run_on(Interrupting(), content, tmp_path / "first")
    checkpoints, first_epoch = files_of(tmp_path / "shared"), records(tmp_path / "first")[0].curve[0]
    copy = run_on(InlineExecutor(), content, shutil.copytree(tmp_path / "first", tmp_path / "copy"))
    assert files_of(tmp_path / "shared") == checkpoints != {}
    moved = run_on(InlineExecutor(), content, (tmp_path / "first").rename(tmp_path / "moved"))
    assert copy.records[0].curve[0] == moved.records[0].curve[0] == first_epoch, "with its timing, so not trained again"
    assert without_timings(tmp_path / "copy") == without_timings(tmp_path / "moved")
    assert files_of(tmp_path / "shared") == {}


def test_a_fault_in_the_report_or_the_csv_stops_no_training_and_blocks_no_resume(images, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ablate.report.page.document.report_html", lambda snapshot: 1 / 0)
    ablate.run_study(study(images, space=WIDTHS, search={"trials": 1}), tmp_path, in_process=True)
    (tmp_path / "trials.csv").unlink()
    (tmp_path / "trials.csv").mkdir()
    run = ablate.run_study(study(images, space=WIDTHS, search={"trials": 2}), tmp_path, in_process=True)
    assert run.trials["status"].tolist() == ["complete"] * 2
    messages = capsys.readouterr().err
    assert messages.count("report.html is not up to date (ZeroDivisionError") == 2
    assert messages.count("trials.csv is not up to date") == 1


def test_export_takes_no_trial_that_is_outside_the_file(images, tmp_path, capsys):
    content, out = study(images, space=WIDTHS), tmp_path / "run"
    widest = max(run_on(InlineExecutor(), content, out).records, key=lambda record: record.flops)
    run_on(InlineExecutor(), content, out, overrides=["search.max_flops=20k"])
    command(capsys, "export", out, "--out", tmp_path / "model")
    assert json.loads((tmp_path / "model" / "config.json").read_text())["model"]["embed_dim"] == 8
    assert "not in the study" in command(
        capsys, "export", out, "--out", tmp_path / "x", "--trial", widest.trial, status=2
    )
