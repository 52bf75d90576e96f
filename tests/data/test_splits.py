from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.data.splits import stratified, whole_groups
from tests.data.made_up import folder, opened, sheet


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=80), st.floats(0.01, 0.99))
def test_a_stratified_share_takes_from_each_class_and_leaves_some(labels, share):
    labels = np.array(labels)
    chosen, fewer = (stratified(labels, s, np.random.default_rng(0), least=1, spare=1) for s in (share, share / 2))
    for label, count in Counter(labels.tolist()).items():
        taken = chosen[labels == label].sum()
        assert abs(taken - share * count) <= 1
        assert (count > 1) <= taken < count
    assert not (fewer & ~chosen).any()


def test_the_held_out_split_is_stratified_seeded_and_apart(tmp_path):
    root = folder(tmp_path, {"a": 40, "b": 20})
    data, half = opened(root), opened(root, fraction=0.5)
    assert np.bincount(data.val.labels).tolist() == [4, 2]
    assert len({image.tobytes() for image in [*data.train.images, *data.val.images]}) == 60
    assert np.array_equal(opened(root).val.images, data.val.images)
    assert not np.array_equal(opened(root, seed=1).val.images, data.val.images)
    assert np.bincount(half.train.labels).tolist() == [18, 9]
    assert np.array_equal(half.val.images, data.val.images)


@settings(max_examples=80)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1, max_size=80), st.floats(0.01, 0.99))
def test_whole_groups_are_held_out_and_every_class_is_still_trained_on(rows, share):
    labels, groups = np.array(rows).T
    held = whole_groups(labels, groups, share, np.random.default_rng(0))
    assert not set(groups[held]) & set(groups[~held])
    assert set(labels[~held]) == set(labels)
    for group in set(groups[~held]):  # no group is left that could bring a missing class at no cost
        rest = set(labels[~held & (groups != group)])
        assert set(labels[groups == group]) <= set(labels[held]) or rest != set(labels)


def test_the_held_out_share_of_each_class_is_near_the_one_asked_for():
    rng = np.random.default_rng(0)
    groups = rng.integers(2000, size=9000)
    labels = (groups % 20 == 0) + 2 * (rng.random(9000) < 0.3)
    held = whole_groups(labels, groups, 0.2, rng)
    assert np.bincount(labels[held]) / np.bincount(labels) == pytest.approx([0.2] * 4, abs=0.03)


@pytest.mark.parametrize(
    ("group", "train", "val"),
    [
        ("none", "a1 a4 a6 a9 b4 b5 b6", "a0 a3 a5 a7 b1 b3 b7"),
        ("patient_id", "a2 a6 a7 a9 b2 b3 b6", "a0 a1 a10 a11 b4 b5 b8"),
    ],
)
def test_a_seed_chooses_the_rows_that_stored_runs_rest_on(tmp_path, group, train, val):
    """Never update these rows."""
    counts = {"a": 12, "b": 9}
    rows = [f"{name}/{at}.png,{name},{name}{at // 2}" for name, count in counts.items() for at in range(count)]
    path = sheet(folder(tmp_path, counts) / "a.csv", "path,label,patient_id", rows)
    data = opened(path, group=group, val_fraction=0.3, fraction=0.5, seed=4, cache_bytes=1)
    for split, expected in ((data.train, train), (data.val, val)):
        files = [Path(file.decode()) for file in split.images]
        assert [file.parent.name + file.stem for file in files] == expected.split()
