"""An ablation's comparison on the test split."""

import io
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ablate
from ablate.analysis.metrics import predictions_from
from ablate.errors import RunFailed
from ablate.execution.confirm import confirm_run
from ablate.report.page.document import report_html
from ablate.report.tables.formats import table_csv, table_markdown
from ablate.report.tables.latex import table_latex
from ablate.report.tables.result import result_table
from ablate.report.tables.table import with_columns
from ablate.store.folder import RunFolder
from ablate.store.predictions import SplitLabels, encode
from ablate.store.watching import RunState
from tests import fake_runs as fake
from tests.execution.made_up import MadeUp, halting_in, pretend_run
from tests.studies import study

FIELDS = ["test_difference", "test_difference_low", "test_difference_high"]
TEST = {"base": [0.70, 0.71, 0.72], "ahead": [0.73, 0.74, 0.75], "level": [0.69, 0.71, 0.74]}


def ablation(**settings):
    """On validation no arm is ahead."""
    arms = {name: ({"model.embed_dim": 8 + n}, [0.8, 0.81, 0.82]) for n, name in enumerate(TEST)}
    return fake.ablation(arms, **settings)


def table_of(snapshot):
    return pd.DataFrame(result_table(snapshot).values).set_index("arm")


@pytest.mark.parametrize("settings", [{}, {"seeds": "auto", "max_seeds": 20}])
def test_it_is_welchs_test_with_one_look(settings):
    frame = table_of(fake.confirmed_arms(ablation(**settings), TEST))
    for name in ("ahead", "level"):
        interval = stats.ttest_ind(TEST[name], TEST["base"], equal_var=False).confidence_interval()
        assert frame.loc[name, FIELDS].tolist() == pytest.approx([np.mean(TEST[name]) - 0.71, *interval])
    pd.testing.assert_series_equal(frame.p_holm, table_of(ablation(**settings)).p_holm)


def test_the_family_is_the_arms_that_were_confirmed():
    assert 0.025 < stats.ttest_ind([0.725, 0.735, 0.745], TEST["base"], equal_var=False).pvalue < 0.05
    test = TEST | {"ahead": [0.725, 0.735, 0.745]}
    verdicts = table_of(fake.confirmed_arms(ablation(), test)).test_verdict
    assert verdicts.tolist() == ["baseline", "inconclusive", "inconclusive"]
    del test["level"]
    assert table_of(fake.confirmed_arms(ablation(), test)).test_verdict.tolist() == ["baseline", "better", "no verdict"]


def test_with_predictions_it_agrees_with_compare(tmp_path):
    rng, labels = np.random.default_rng(0), np.zeros(400, int)
    correct = {name: rng.random((3, 400)) < rate for name, rate in zip(TEST, (0.7, 0.85, 0.7), strict=True)}
    snapshot = fake.confirmed_arms(ablation(), {name: runs.mean(1) for name, runs in correct.items()})
    records = [r.model_copy(update={"test_fingerprint": "a" * 16}) for r in snapshot.records]
    manifest = snapshot.manifest.model_copy(update={"test_fingerprint": "a" * 16})
    folder = fake.write(tmp_path, replace(snapshot, manifest=manifest, records=records))
    folder.predictions.write_labels("a" * 16, SplitLabels(labels, None))
    runs = [{"arm": name, "seed": seed, "correct": run} for name in TEST for seed, run in enumerate(correct[name])]
    for record, run in zip(records[9:], runs, strict=True):
        logits = np.stack([run["correct"], ~run["correct"]], 1).astype(float)
        folder.predictions.trial_file(record.trial).write_bytes(encode({"test": predictions_from(labels, logits)}))
    frame, expected = table_of(folder.read()), ablate.compare(runs, "base")
    assert expected.covers[1] == "seeds and images"
    np.testing.assert_allclose(frame[FIELDS], expected[["difference", "low", "high"]])
    assert frame.test_verdict.tolist() == expected.verdict.tolist() == ["baseline", "better", "inconclusive"]


def test_it_has_the_references_and_the_twins_of_the_main_comparison():
    arms = {name: {"model.shift": name} for name in ("mask", "pad", "none")}
    means = {"mask, epochs=3": 0.6, "pad, epochs=3": 0.7, "none, epochs=3": 0.55}
    means |= {"mask, epochs=12": 0.8, "pad, epochs=12": 0.9, "none, epochs=12": 0.83}
    test = {name: [mean - 0.001, mean, mean + 0.001] for name, mean in means.items()}
    frame = table_of(fake.confirmed_arms(fake.at_lengths(arms, lambda *_: 0.8), test))
    assert frame.test_verdict.tolist() == ["baseline", "cost only", "worse", "baseline", "cost only", "better"]
    assert frame.test_difference.tolist() == pytest.approx([0, np.nan, -0.05, 0, np.nan, 0.03], nan_ok=True)


def test_a_failed_fresh_seed_holds_the_verdict_back():
    snapshot = fake.confirmed_arms(ablation(), TEST)
    snapshot.records[-1] = snapshot.records[-1].model_copy(update={"status": "failed", "test_scores": {}})
    assert table_of(snapshot).test_verdict.tolist() == ["baseline", "better", "no verdict"]


def test_every_format_has_the_columns():
    snapshot = fake.confirmed_arms(ablation(), TEST)
    table = result_table(snapshot)
    for text in (table_markdown(table), table_latex(table, "tab:a"), report_html(RunState(snapshot))):
        assert "Test difference" in text and "Test verdict" in text
    assert list(pd.read_csv(io.StringIO(table_csv(table))))[-4:] == [*FIELDS, "test_verdict"]
    rows = with_columns(table, ["test_difference", "test verdict"]).rows
    assert rows[:2] == [["–", "baseline"], ["+3.00 [+0.73, +5.27]", "better"]]


def test_there_are_no_columns_without_test_scores():
    snapshot = fake.confirmed_arms(ablation(), TEST)
    no_test_split = replace(snapshot, records=[r.model_copy(update={"test_scores": {}}) for r in snapshot.records])
    for table in map(result_table, (ablation(), no_test_split)):
        assert "Test verdict" not in table.headings and "test_verdict" not in table_csv(table)


def test_a_missing_verdict_is_explained():
    def notes(test):
        return result_table(fake.confirmed_arms(ablation(), test)).notes

    one_each = {name: scores[:1] for name, scores in TEST.items()}
    assert "On test, ahead; level: one run cannot show the spread between seeds." in notes(one_each)
    assert "On test, ahead; level: a verdict needs fresh seeds on both sides." in notes({"ahead": TEST["ahead"]})
    assert not any(note.startswith("On test") for note in notes(TEST))


def test_more_seeds_for_one_arm_leave_the_others_finished(images, tmp_path):
    def confirm(executor, seeds, trials=()):
        with suppress(RunFailed):
            confirm_run(RunFolder(tmp_path), seeds, [], executor, lambda folder: None, trials)
        return with_columns(result_table(RunFolder(tmp_path).read()), ["fresh seeds", "test verdict"]).rows

    pretend_run(study(images, space={"model.embed_dim": {"choice": [8, 12, 16]}}, ablation={"seeds": 1}), tmp_path)
    assert confirm(MadeUp(), 2)[1:] == [["2", "inconclusive"]] * 2
    halted = confirm(MadeUp(halting_in(9), at_once=1), 5, trials=[2])
    assert halted[1:] == [["2", "inconclusive"], ["2 + 3 unfinished", "no verdict"]]
    assert confirm(MadeUp(), 5, trials=[2])[1:] == [["2", "inconclusive"], ["5", "inconclusive"]]
