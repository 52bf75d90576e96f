"""Units that several splits share, and folds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score, roc_auc_score

from ablate.analysis.results import confirmations, results_of
from ablate.analysis.stats.images import between_images
from ablate.analysis.stats.units import Units, independent_blocks
from ablate.store.predictions import SplitLabels
from tests import fake_runs as fake

SPLIT = st.lists(st.tuples(st.integers(0, 25), st.integers(0, 4)), min_size=1, max_size=8)  # digests and groups
ORACLES = {
    "accuracy": lambda labels, logits: accuracy_score(labels, logits.argmax(1)),
    "balanced_accuracy": lambda labels, logits: balanced_accuracy_score(labels, logits.argmax(1)),
    "macro_f1": lambda labels, logits: f1_score(labels, logits.argmax(1), average="macro"),
    "auc": lambda labels, logits: roc_auc_score(labels, logits[:, 1] - logits[:, 0]),
}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(SPLIT, min_size=2, max_size=4))
def test_images_are_one_unit_just_if_a_chain_of_groups_and_digests_links_them(splits):
    images = [(at, digest, group) for at, split in enumerate(splits) for digest, group in split]
    linked = np.array([[a[1] == b[1] or a[::2] == b[::2] for b in images] for a in images])
    for _ in range(6):
        linked = linked @ linked
    columns = [np.array(split, np.uint64).T for split in splits]
    units = tuple(Units.of({"f": SplitLabels(groups, groups, digests)}) for digests, groups in columns)
    numbers = {split: (at, own) for at, block in enumerate(independent_blocks(units)) for split, own in block.items()}
    found = [(numbers[split][0], unit) for split in units for unit in numbers[split][1][split.groups]]
    assert np.array_equal([[a == b for b in found] for a in found], linked)


def test_older_splits_share_units_by_fingerprint_and_groups_by_their_names():
    def blocks(*splits):
        return len(independent_blocks(tuple(map(Units.of, splits))))

    old = SplitLabels(np.zeros(3))
    assert (blocks({"a": old}, {"a": old}), blocks({"a": old}, {"b": old})) == (1, 2)

    def scan(digest, patient):
        return {"f": SplitLabels(np.zeros(1), np.zeros(1), np.array([digest], np.uint64), None, np.array([patient]))}

    assert [blocks(scan(1, a), scan(2, b)) for a, b in (("ann", "ann"), ("ann", "bo"), ("", ""))] == [1, 2, 2]


def cross_validated(tmp_path, snapshot, sizes=(40, 60, 80)):
    labels = {f"fold{n}": SplitLabels(np.arange(size) % 3 // 2, np.arange(size) // 2) for n, size in enumerate(sizes)}
    labels["test"] = SplitLabels(np.arange(90) % 2)

    def logits(record, fingerprint):
        own = labels[fingerprint].labels
        return np.eye(2)[own] + np.random.default_rng([record.trial, len(own)]).normal(size=(len(own), 2))

    snapshot = fake.with_predictions(fake.in_folds(snapshot, len(sizes)), tmp_path, labels, logits)
    return snapshot, labels, logits


@pytest.mark.parametrize("metric", ORACLES)
def test_a_seeds_score_is_its_folds_mean_with_an_interval_over_all_groups(tmp_path, metric):
    snapshot = fake.changed(fake.ablation({"base": ({}, [0.8] * 3)}), metric=metric)
    snapshot, labels, logits = cross_validated(tmp_path, snapshot)
    sample = results_of(snapshot)[0].sample
    scores = [ORACLES[metric](labels[f"fold{r.fold}"].labels, logits(r, f"fold{r.fold}")) for r in snapshot.records]
    assert sample.values == pytest.approx(np.reshape(scores, (3, 3)).mean(1))
    assert (sample.images.images, sample.images.groups) == (180, 90)
    assert sample.images.effects.sum() == pytest.approx(0, abs=1e-6)
    low, high = sample.interval(0.05)
    assert low < sample.mean < high


def test_folds_widen_the_images_variance_as_nadeau_and_bengio_say(tmp_path):
    snapshot, labels, logits = cross_validated(tmp_path, fake.few_models(), sizes=(600,) * 5)
    sample = results_of(snapshot)[0].sample
    correct = [logits(r, f"fold{r.fold}").argmax(1) == labels[f"fold{r.fold}"].labels for r in snapshot.records[:5]]
    groups = np.reshape(correct, (-1, 2)).mean(1)
    of_a_fold = groups.var(ddof=1) / 300
    assert between_images([(1, sample.images)])[0] == pytest.approx((1 / 5 + 1 / 4) * of_a_fold, rel=0.01)
    assert sample.n == 1 and sample.interval(0.05)[0] < sample.mean - 1.96 * np.sqrt(0.45 * of_a_fold)


def test_on_a_test_split_the_folds_models_are_averaged_and_nothing_is_widened(tmp_path):
    snapshot = fake.changed(fake.ablation({"base": ({}, [0.8] * 2)}), test_fingerprint="test")
    snapshot, labels, logits = cross_validated(tmp_path, fake.confirmed_arms(snapshot, {"base": [0.8] * 2}))
    (found,) = confirmations(snapshot).values()
    correct = np.mean([logits(r, "test").argmax(1) == labels["test"].labels for r in snapshot.records[6:]], axis=0)
    assert found.test.mean == pytest.approx(correct.mean())
    assert found.test.images.effects == pytest.approx((correct - correct.mean()) / 90)
    assert (found.test.images.inflation, found.validation.images.inflation) == (1, 2.5)
