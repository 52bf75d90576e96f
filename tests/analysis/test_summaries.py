"""One answer over all conditions."""

import json
import math
import random

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ablate.analysis.arms import arm_contrasts, arm_results, looks_taken, results_on_test
from ablate.analysis.conditions import Namer, ordered_keys, size_key
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.verdicts import holm, more_seeds
from ablate.errors import InputError
from ablate.report.tables.result import result_table
from ablate.store.folder import RunFolder
from ablate.store.predictions import SplitLabels
from tests import fake_runs as fake

ARMS = {"attention": {"model.block": "attention"}, "mlp": {"model.block": "spatial_mlp"}}
WIDTHS = {"model.embed_dim": [16, 32, 64]}


def with_gaps(gaps, deviation=0.002, seeds=5, space=WIDTHS, **settings):
    rng = random.Random(0)
    by_level = dict(zip(map(str, next(iter(space.values()))), gaps, strict=True))

    def scores(name, level, *_):
        return [0.7 + by_level[str(level)] * (name == "mlp") + rng.gauss(0, deviation) for _ in range(seeds)]

    return fake.crossed(ARMS, space, scores, **settings)


def summary_of(snapshot, results=arm_results):
    return results(snapshot)[-1].summary


@pytest.mark.parametrize(
    ("gaps", "mean", "trend"),
    [
        ((0.01, 0.03, 0.05), "better", "grows"),
        ((-0.01, -0.03, -0.05), "worse", "grows"),
        ((-0.05, -0.03, -0.01), "worse", "shrinks"),
        ((0.05, 0.02, -0.001), "better", "shrinks"),  # the last is not shown to be negative
        ((-0.03, 0.0, 0.03), "equivalent", "changes sign"),
        ((0.03, -0.03, 0.03), "better", "changes sign"),
        ((0.02, 0.02, 0.024), "better", "no clear trend"),
    ],
)
def test_the_words_follow_the_gaps(gaps, mean, trend):
    summary = summary_of(with_gaps(gaps))
    assert (summary.mean.verdict, summary.trends["model.embed_dim"].verdict) == (mean, trend)
    assert summary.mean.difference == pytest.approx(np.mean(gaps), abs=0.003)
    assert summary.trends["model.embed_dim"].difference == pytest.approx(gaps[2] - gaps[0], abs=0.004)


def test_a_gap_of_unknown_sign_rises_and_one_that_stays_put_is_steady():
    luck = [-0.04, -0.02, 0, 0.02, 0.04]  # a seed's, at every size
    noise = random.Random(0).gauss

    def summary(slope):
        def scores(name, width):
            return [0.7 + (name == "mlp") * (own + slope * math.log2(width / 32)) + noise(0, 0.0005) for own in luck]

        return summary_of(fake.crossed(ARMS, WIDTHS, scores))

    assert [summary(slope).trends["model.embed_dim"].verdict for slope in (0.01, -0.01, 0)] == [
        "rises",
        "falls",
        "steady",
    ]


def test_a_mean_names_the_conditions_that_go_against_it():
    snapshot = with_gaps((-0.02, 0.03, 0.05), space=WIDTHS | {"train.epochs": [2, 4]})
    assert "mlp over all conditions: yet worse at embed_dim=16." in result_table(snapshot).notes


def test_a_diverged_seed_hides_no_condition_that_goes_against_a_mean():
    gaps = {"attention": (0, 0, 0), "mlp": (-0.02, 0.03, 0.05), "unstable": (0.02, -0.03, -0.05)}

    def scores(name, width):
        seeds = [0.7 + gaps[name][width // 32] + seed / 1000 for seed in range(5)]
        return [*seeds[:4], None] if (name, width) == ("unstable", 64) else seeds

    notes = result_table(fake.crossed(ARMS | {"unstable": {"model.shift": "none"}}, WIDTHS, scores)).notes
    assert [note for note in notes if "over all conditions" in note] == [
        "mlp over all conditions: yet worse at embed_dim=16.",
        "unstable over all conditions: yet better at embed_dim=16.",
    ]


def test_summaries_are_t_tests_of_each_seeds_sum_under_one_correction():
    snapshot = with_gaps((0.0, 0.004, 0.012), deviation=0.004)
    results = arm_results(snapshot)
    base, other = (np.array([r.sample.values for r in results[at::2]]) for at in (0, 1))
    weights = [*np.eye(3), np.full(3, 1 / 3), np.array([-1, 0, 1])]
    tests = [stats.ttest_ind(each @ other, each @ base, equal_var=False) for each in weights]
    summary = results[1].summary
    found = [*(r.comparison for r in results[1::2]), summary.mean, summary.trends["model.embed_dim"]]
    assert [c.p_holm for c in found] == pytest.approx(holm([test.pvalue for test in tests]))
    assert [(c.low, c.high) for c in found] == [pytest.approx(tuple(test.confidence_interval())) for test in tests]


def test_a_condition_that_repeats_another_adds_no_evidence_unless_its_images_are_new(tmp_path):
    rng = np.random.default_rng(0)
    quirks = {"attention": rng.normal(size=(400, 2)), "spatial_mlp": rng.normal(size=(400, 2))}
    order = rng.permutation(400)

    def width(name, second_digests):
        snapshot = fake.crossed(ARMS, {"data.fraction": [0.5, 1]}, lambda *_: [0.8] * 3)
        first, second = snapshot.manifest.datasets
        labels = {first: SplitLabels(np.zeros(400, int), None, np.arange(400))}
        labels[second] = SplitLabels(np.zeros(400, int), None, second_digests)

        def logits(record, fingerprint):
            found = quirks[record.model["block"]] + 0.1 * np.random.default_rng(record.seed).normal(size=(400, 2))
            return found if fingerprint == first else found[order]

        results = arm_results(fake.with_predictions(snapshot, tmp_path / name, labels, logits))
        mean, one = results[1].summary.mean, results[1].comparison
        assert mean.covers == "seeds and images"
        return (mean.high - mean.low) / (one.high - one.low)

    assert width("same", order) == pytest.approx(1, abs=0.01)
    assert width("new", order + 400) == pytest.approx(math.sqrt(0.5), abs=0.02)


def test_lost_and_unfinished_seeds_hold_a_summary_back():
    def summary(last, gap=0.05):
        scores = fake.around(lambda name, _: 0.7 + gap * (name == "mlp"))
        snapshot = fake.crossed(ARMS, WIDTHS, scores)
        snapshot.records[-1] = snapshot.records[-1].model_copy(update={"status": last, "scores": {}})
        found = summary_of(snapshot)
        return found.mean.verdict, found.trends["model.embed_dim"].verdict

    assert summary("running") == summary("failed") == ("no verdict", "no verdict")
    assert summary("diverged") == ("inconclusive", "no clear trend")
    assert summary("diverged", gap=-0.05)[0] == "worse"


def test_twins_have_no_summary_of_their_own():
    arms = {"attention": {"model.block": "attention"}, "padded": {"model.block": "attention", "model.shift": "pad"}}
    arms |= {"mlp": {}, "padded mlp": {"model.shift": "pad"}}
    snapshot = fake.crossed(arms, WIDTHS, fake.around(lambda name, _: 0.7 + 0.01 * len(name)))
    frame = pd.DataFrame(result_table(snapshot).values)
    assert frame.pooled_verdict[1:4].tolist() == ["cost only", "worse", "cost only"]
    assert len(arm_contrasts(snapshot)) == 3 + 2


def test_an_arm_that_ignores_the_condition_is_counted_once():
    arms = {"base": {}, "fixed": {"model.embed_dim": 8}}
    scores = {"base": lambda width: [0.6 + width / 1000] * 3, "fixed": lambda _: [0.70, 0.72, 0.74]}
    results = arm_results(fake.crossed(arms, WIDTHS, lambda name, width: scores[name](width)))
    mean, one = results[1].summary.mean, results[1].comparison
    assert mean.high - mean.low == pytest.approx(one.high - one.low)


def test_an_arm_that_stands_for_the_baseline_in_one_condition_has_no_gap_there():
    snapshot = fake.crossed(ARMS, WIDTHS, fake.around(lambda name, _: 0.7 + 0.03 * (name == "mlp")))
    _, first, *others = snapshot.manifest.arms
    snapshot = fake.changed(
        snapshot, arms=[first.model_copy(update={"baseline": True, "against": first.name}), *others]
    )
    assert result_table(snapshot).values[-1]["pooled_difference"] == pytest.approx(0.02)
    with pytest.raises(InputError, match="stands for it"):
        result_table(snapshot, baseline="attention")


def test_one_arm_alone_has_its_conditions_and_no_summary():
    table = result_table(fake.crossed({"mlp": {}}, WIDTHS, fake.around(lambda *_: 0.7)))
    assert [row[:2] for row in table.rows] == [["mlp", "16"], ["mlp", "32"], ["mlp", "64"]]


def test_each_step_of_a_cumulative_design_is_summed_up_against_the_one_before():
    arms = {"base": {}, "deep": {"model.depths": [4, 4]}, "wide": {"model.depths": [4, 4], "model.mlp_ratio": 4}}
    means = {"base": 0.7, "deep": 0.75, "wide": 0.73}
    table = result_table(fake.crossed(arms, WIDTHS, fake.around(lambda name, _: means[name]), cumulative=True))
    assert [row["pooled_difference"] for row in table.values[1:3]] == pytest.approx([0.05, -0.02])
    assert "Each arm is compared with the arm before in its own condition." in table.notes


def test_auto_adds_seeds_in_every_condition_while_the_mean_is_open():
    snapshot = with_gaps((0.3, 0.008, -0.29), deviation=0.004, seeds=3, max_seeds=20)
    snapshot.manifest.study["ablation"]["seeds"] = "auto"
    results, asked = arm_results(snapshot), {arm.name: 3 for arm in snapshot.manifest.arms}
    assert (results[1].comparison.verdict, results[1].summary.mean.verdict) == ("better", "inconclusive")
    assert results[1].summary.mean.level > 0.99  # an early look
    family = list(arm_contrasts(snapshot).values())
    assert more_seeds(asked, [family], rules_of(snapshot.manifest)) == dict.fromkeys(asked, 5)


def confirmed_on_two_sources(seeds):
    snapshot = fake.crossed(ARMS, {"data.source": ["a", "b"]}, fake.around(lambda *_: 0.7))
    parts = {n: part.model_copy(update={"test_fingerprint": f"t{n}"}) for n, part in snapshot.manifest.datasets.items()}
    snapshot = fake.changed(snapshot, datasets=parts, test_fingerprint=f"t{next(iter(parts))}")
    test = {
        a.name: [0.6 + 0.05 * (a.variant == "mlp") + n / 1000 for n in range(seeds)] for a in snapshot.manifest.arms
    }
    return fake.confirmed_arms(snapshot, test)


def test_the_test_splits_of_several_data_sets_have_a_summary_and_count_their_looks():
    first = summary_of(confirmed_on_two_sources(3), results_on_test).mean
    assert (first.verdict, first.difference, first.level) == ("better", pytest.approx(0.05), 0.95)
    again = fake.changed(confirmed_on_two_sources(5), looks=looks_taken(confirmed_on_two_sources(3)))
    assert summary_of(again, results_on_test).mean.level == 0.975
    assert summary_of(again).mean.level == 0.95
    del again.records[-5:]
    assert summary_of(again, results_on_test).mean.verdict == "no verdict"


def test_which_keys_have_an_order():
    space = {"model.depths": [[2, 6], [1, 1], [2, 2]], "train.epochs": [8, 2], "data.seed": [0, 1]}
    manifest = fake.crossed(ARMS, space | {"model.shift": ["pad", "none"]}, lambda *_: [0.7]).manifest
    assert ordered_keys(manifest) == {"model.depths": [(1, 1), (2, 2), (2, 6)], "train.epochs": [2, 8]}
    assert size_key(manifest) == "model.depths"


def test_folders_go_by_as_many_last_parts_as_tell_them_apart():
    def names(*sources):
        manifest = fake.crossed(ARMS, {"data.source": sources}, lambda *_: [0.7]).manifest
        return list(Namer(manifest).levels["data.source"].values())

    assert names("cifar10", "/home/ann/photos/") == ["cifar10", "photos"]
    assert names("/home/ann/day/images", "/home/ann/night/images") == ["day/images", "night/images"]


def test_a_released_run_of_named_arms_at_several_lengths_keeps_its_verdicts(tmp_path):
    snapshot = with_gaps((0.004, 0.006), space={"train.epochs": [3, 12]}, summaries=False)
    folder = fake.write(tmp_path, snapshot)
    content = json.loads(folder.manifest_file.read_text())
    for arm in content["arms"]:
        del arm["variant"], arm["condition"], arm["dataset"]
        arm["against"] = None
    folder.manifest_file.write_text(json.dumps(content))
    opened = RunFolder(tmp_path).read()
    assert opened.manifest.arms == snapshot.manifest.arms
    results = arm_results(opened)
    p_values = [
        stats.ttest_ind(results[at].sample.values, results[at + 1].sample.values, equal_var=False).pvalue
        for at in (0, 2)
    ]
    assert [result.comparison.p_holm for result in results[1::2]] == pytest.approx(holm(p_values))
    assert not any(result.summary for result in results)
