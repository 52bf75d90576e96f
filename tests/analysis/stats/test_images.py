"""Intervals and verdicts that count the luck of the images too."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ablate
from ablate.analysis.stats.looks import Rules
from ablate.analysis.stats.verdicts import verdicts
from ablate.errors import InputError
from benchmarks.statistics.arms import DECISIVE, MIXES, World, against_the_first, false_verdicts, sample, saving


def results(gaps=(0.0,), images=500, seeds=5, quirks=0.3, deviation=0.004, seed=0):
    world = World(seed, gaps, images, quirks, deviation)
    runs = ((arm, s, world.run(arm, s)) for arm in range(len(gaps) + 1) for s in range(seeds))
    return pd.DataFrame({"arm": arm, "seed": s, "accuracy": run.mean(), "correct": run} for arm, s, run in runs)


def compared(frame, **options):
    return ablate.compare(frame, 0, **options).iloc[1]


@pytest.mark.parametrize("seed", range(3))
def test_an_interval_is_as_wide_as_the_multi_bootstraps(seed):
    frame, rng = results(seeds=10, seed=seed), np.random.default_rng(0)
    base, other = (np.stack(frame.correct[frame.arm == arm]) for arm in (0, 1))
    gaps = []
    for _ in range(1500):
        images = rng.integers(500, size=500)
        gaps.append(
            other[rng.integers(10, size=10)][:, images].mean() - base[rng.integers(10, size=10)][:, images].mean()
        )
    row = compared(frame)
    assert row.covers == "seeds and images"
    assert row.high - row.low == pytest.approx(np.ptp(np.quantile(gaps, [0.025, 0.975])), rel=0.1)
    assert compared(frame.drop(columns="correct")).covers == "seeds"


@pytest.mark.parametrize("seeds", [3, 20, None])
def test_arms_that_differ_only_image_by_image_are_rarely_told_apart(seeds):
    assert false_verdicts(seeds, "200 images", studies=300) <= 0.05


def test_seeds_alone_would_tell_them_apart():
    frames = [results(images=200, seeds=20, seed=seed).drop(columns="correct") for seed in range(20)]
    assert np.mean([compared(frame).verdict in ("better", "worse") for frame in frames]) > 0.3


def test_auto_finds_as_much_as_a_fixed_design_with_far_fewer_trials():
    _, trials, fixed_trials = saving(*MIXES["4 clear, 3 close"], studies=30)
    assert trials <= 0.7 * fixed_trials


def test_copies_of_an_image_in_one_group_add_no_certainty():
    frame = results()
    copied = frame.assign(correct=[np.repeat(run, 4) for run in frame.correct])
    grouped = compared(copied, groups=[f"patient {n}" for n in np.repeat(range(500), 4)])
    assert (grouped.low, grouped.high) == pytest.approx((compared(frame).low, compared(frame).high), abs=0.001)
    assert compared(copied).high < grouped.high


@pytest.mark.parametrize("right", [0, 1, 150, 199, 200])
def test_seeds_that_agree_get_about_wilsons_interval(right):
    interval = sample([(np.arange(200) < right).astype(float)] * 3).interval(0.05)
    low, high = stats.binomtest(right, 200).proportion_ci(method="wilson")
    assert interval[0] <= low + 1e-9 and high - 1e-9 <= interval[1]
    assert np.ptp(interval) <= (high - low) * (3 if right in (1, 199) else 1.05)
    assert 0 <= interval[0] < interval[1] <= 1


def test_an_arm_that_is_ahead_in_each_of_a_few_groups_is_better():
    rng, groups = np.random.default_rng(0), np.arange(1200) % 12
    rates = rng.uniform(0.6, 0.8, 12)[groups]
    runs = [{"arm": a, "seed": s, "correct": rng.random(1200) < rates + a / 20} for a in (0, 1) for s in range(5)]
    assert compared(runs, groups=groups).verdict == "better"
    assert false_verdicts(5, "20 uneven groups, two arms", studies=300) <= 0.05


def test_one_arms_interval_holds_over_uneven_groups():
    worlds = (World(seed, [], 1000, 0.3, 0.004, groups=40) for seed in range(400))
    intervals = np.array(
        [sample([w.run(0, seed) for seed in range(3)], groups=w.groups).interval(0.05) for w in worlds]
    )
    assert np.mean((intervals[:, 0] > 0.8) | (intervals[:, 1] < 0.8)) <= 0.06


def test_two_seeds_far_above_guessing_beat_it():
    assert sample([(np.arange(500) < right) * 1.0 for right in (350, 400)]).beats(0.1, alpha=0.005)
    assert not sample([(np.arange(500) < right) * 1.0 for right in (52, 58)]).beats(0.1, alpha=0.05)


def test_arms_that_agree_on_a_few_images_are_not_equivalent():
    runs = [{"arm": arm, "seed": seed, "correct": [1] * 30} for arm in (0, 1) for seed in range(5)]
    assert compared(runs).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("world", "needs"),
    [
        ({"gaps": [0.015], "images": 5000, "quirks": 0.02, "deviation": 0.012}, "more seeds"),
        ({"gaps": [0.015], "images": 200}, "more validation images"),
        ({"gaps": [0.0], "images": 5000, "deviation": 0.02, "seeds": 20}, "neither within reason"),
    ],
)
def test_an_inconclusive_arm_says_what_would_settle_it(world, needs):
    rows = pd.DataFrame(compared(results(**world, seed=seed)) for seed in range(20)).query("verdict == 'inconclusive'")
    assert rows.needs.notna().all() and rows.needs.mode()[0] == needs
    assert (rows.images_needed.notna() == (rows.needs == "more validation images")).all()


def test_two_seeds_give_no_figure():
    rows = [compared(results(seeds=2, seed=seed)) for seed in range(5)]
    assert all(row.needs and pd.isna(row.seeds_needed) and pd.isna(row.images_needed) for row in rows)


def test_the_images_asked_for_settle_it_about_four_times_in_five():
    rows = (compared(results([0.02], 400, seed=seed)) for seed in range(100))
    row = next(row for row in rows if abs(row.difference - 0.02) < 0.001 and pd.notna(row.images_needed))
    settled = [World(seed, [0.02], row.images_needed, 0.3, 0.004).study(5)[0] == ["better"] for seed in range(100)]
    assert 0.7 < np.mean(settled) < 0.99


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"correct": [1, 0, 1]}, {}, r"the same images, but have the lengths \[2, 3\]"),
        ({"correct": [2, 0]}, {}, "0 or 1 for each image"),
        ({"correct": "[1, 0]"}, {}, "list or array"),
        ({"correct": 1}, {}, "list or array"),
        ({"correct": [True, False]}, {"groups": [1]}, "and groups must cover"),
    ],
)
def test_bad_input_is_named(second, options, message):
    with pytest.raises(InputError, match=message):
        ablate.compare([{"arm": 0, "seed": 0, "correct": [1, 0]}, {"arm": 1, "seed": 0} | second], 0, **options)


def test_a_score_that_its_images_contradict_is_refused():
    with pytest.raises(InputError, match="arm 0, seed 0 has the score 0"):
        compared(results().assign(accuracy=0.5))


def test_seeds_that_agree_by_chance_among_many_noisy_arms_give_few_false_verdicts():
    worlds = [World(seed, [0] * 12, 2000, 0.1, 0.03) for seed in range(150)]
    families = [against_the_first([sample([w.run(arm, 0), w.run(arm, 1)]) for arm in range(13)]) for w in worlds]
    found = [verdicts(family, Rules()) for family in families]
    assert np.mean([min(each.p for each in family) < 0.05 / 12 for family in found]) > 0.07  # Holm's on Welch's own
    assert np.mean([any(each.verdict in DECISIVE for each in family) for family in found]) < 0.05


def test_a_lone_comparison_keeps_its_p_value_beside_arms_with_fewer_seeds():
    alone = compared(frame := results(gaps=(0.07,), seeds=8))
    assert alone.p_holm == pytest.approx(alone.p)
    noisy = results(gaps=(0.0, 0.0), seeds=2, deviation=0.05, seed=2).query("arm == 2")
    assert compared(pd.concat([frame, noisy])).p_holm == pytest.approx(2 * alone.p)
