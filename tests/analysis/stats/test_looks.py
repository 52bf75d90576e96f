"""A run counts the times that its verdicts could be read, whatever its file says now."""

from contextlib import suppress

import numpy as np
import pytest
from scipy import stats

import ablate
from ablate.errors import RunFailed
from ablate.report.tables.result import result_table
from tests.execution.made_up import MadeUp, confirm_on, halting_in, learning, pretend_run
from tests.studies import study

GAPS = {"spatial_mlp": 0, "pooling": 0.055, "identity": -0.01}


def score(block, seed):
    return 0.7 + GAPS[block] + np.random.default_rng([seed, len(block)]).normal(0, 0.02)


def noisy(record, resources):
    return learning(record, score(record.model["block"], record.seed))


@pytest.fixture
def launch(images, tmp_path):
    def launch(behaviour=noisy, blocks=("spatial_mlp", "pooling"), **ablation):
        content = study(images, train={"epochs": 1}, space={"model.block": {"choice": list(blocks)}}, ablation=ablation)
        with suppress(RunFailed):
            pretend_run(content, tmp_path, behaviour, at_once=1)
        return ablate.load_run(tmp_path).table

    return launch


def welch(seeds, alpha, block="pooling"):
    arm, baseline = ([score(name, seed) for seed in seeds] for name in (block, "spatial_mlp"))
    return pytest.approx(list(stats.ttest_ind(arm, baseline, equal_var=False).confidence_interval(1 - alpha)))


def interval(table, row=1):
    return [table.low[row], table.high[row]]


def test_each_raise_of_seeds_is_a_look_and_a_relaunch_is_none(launch, tmp_path):
    launch(seeds=1)  # which tests nothing
    for looks, seeds in enumerate([3, 4, 6], 1):
        assert interval(launch(seeds=seeds)) == welch(range(seeds), 0.05 / looks)
        assert interval(launch(seeds=seeds)) == welch(range(seeds), 0.05 / looks)
    assert interval(launch(seeds=2)) == welch(range(6), 0.05 / 3)
    notes = " ".join(result_table(ablate.load_run(tmp_path).snapshot).notes)
    assert "corrected for 2 earlier looks at fewer seeds, so its interval is drawn at 98.333%" in notes


def test_seeds_that_never_gave_a_verdict_and_a_new_arm_have_had_no_look(launch):
    assert launch(halting_in(4, noisy), seeds=3).verdict[1] == "no verdict"
    assert interval(launch(seeds=4)) == welch(range(4), 0.05)
    table = launch(seeds=5, blocks=GAPS)
    assert interval(table) == welch(range(5), 0.025) and interval(table, 2) == welch(range(5), 0.05, "identity")


@pytest.mark.parametrize("edit", [{"max_seeds": 3}, {"max_seeds": 5}, {"seeds": 3}, {"seeds": 8}])
def test_no_edit_takes_back_the_looks_of_auto(launch, edit):
    before = launch(seeds="auto", max_seeds=8)
    assert before.n[1] == 8 and interval(before) == welch(range(8), 0.04)
    assert interval(launch(**{"seeds": "auto"} | edit)) == interval(before)


def test_a_lower_max_seeds_makes_no_last_look_of_an_early_one(launch):
    blocks = ("spatial_mlp", "identity")
    before = launch(blocks=blocks, seeds="auto", max_seeds=8)
    assert before.n[1] < 8 and interval(before) == welch(range(before.n[1]), 0.005, "identity")
    assert interval(launch(blocks=blocks, seeds="auto", max_seeds=int(before.n[1]))) == interval(before)


def test_the_looks_of_an_interrupted_auto_count(launch):
    assert launch(halting_in(12, noisy), seeds="auto", max_seeds=8).verdict[1] == "no verdict"
    assert interval(launch(seeds=7)) == welch(range(7), 0.05 / 3)


def test_an_interruption_alone_costs_auto_nothing(launch):
    launch(halting_in(12, noisy), seeds="auto", max_seeds=8)
    assert interval(launch(seeds="auto", max_seeds=8)) == welch(range(8), 0.04)


def test_more_fresh_seeds_are_a_look_on_test_alone(launch, tmp_path):
    before = launch(seeds=3)
    for looks, seeds in ((1, 3), (1, 3), (2, 5), (2, 2)):
        fresh = {r.seed for r in confirm_on(MadeUp(noisy), tmp_path, seeds).records if r.phase == "confirm"}
        table = ablate.load_run(tmp_path).table
        assert [table.test_difference_low[1], table.test_difference_high[1]] == welch(fresh, 0.05 / looks)
        assert interval(table) == interval(before)
