import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ablate.data.description import describe
from ablate.data.loading import open_dataset, open_test
from ablate.errors import InputError
from ablate.store.predictions import PredictionFiles, labels_of_split
from tests.data.made_up import (
    accuracy,
    as_parquet,
    clothes,
    folder,
    noise,
    npz,
    opened,
    save,
    sheet,
    spec,
    watch_reading,
)


def patients(path, sizes, classes=2, **changes):
    """Each patient has every class in turn."""
    ids = np.repeat(np.arange(len(sizes)), sizes)
    arrays = {"train_patient_id": np.char.add("P", ids.astype(str)), "val_images": None, "val_labels": None}
    return npz(path, train=len(ids), classes=classes, **arrays | changes)


def names(split):
    return labels_of_split(split).names.tolist()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(2, 7), min_size=12, max_size=30),
    folds=st.integers(2, 6),
    seed=st.integers(0, 99),
    fraction=st.sampled_from([1, 0.4]),
    test_fraction=st.sampled_from([None, 0.2]),
)
def test_no_group_is_on_both_sides_and_each_image_is_held_out_once(
    tmp_path_factory, sizes, folds, seed, fraction, test_fraction
):
    path = patients(tmp_path_factory.mktemp("folds") / "data.npz", sizes)
    with np.load(path) as arrays:
        rows = {image.tobytes(): row for row, image in enumerate(arrays["train_images"].transpose(0, 3, 1, 2))}
        patient = arrays["train_patient_id"]

    def rows_of(split):
        return [rows[image.tobytes()] for image in split.images]

    asked = spec(path, folds=folds, seed=seed, fraction=fraction, test_fraction=test_fraction, group="patient_id")
    data = open_dataset(asked)
    test = rows_of(open_test(asked, data)) if test_fraction else []
    held = []
    for fold in map(data.fold, range(folds)):
        train, val = rows_of(fold.train), rows_of(fold.val)
        assert not set(patient[train]) & set(patient[val])
        assert not set(patient[train + val]) & set(patient[test])
        assert len(train) == pytest.approx(fraction * (len(rows) - len(val) - len(test)), abs=1)
        assert names(fold.val) == [f"train[{row}]" for row in val]
        assert labels_of_split(fold.val).group_names.tolist() == patient[val].tolist()
        held += val
    assert sorted(held + test) == list(range(len(rows)))


def test_folds_are_stratified_seeded_and_take_in_the_validation_split(tmp_path):
    root = folder(tmp_path, {"train/a": 16, "train/b": 8, "val/a": 4, "val/b": 2, "test/a": 2})
    save(root / "test/b/copy.png", Image.open(root / "val/b/0.png"))
    data, facts = describe(spec(root, folds=5))
    assert facts["folds"] == [{"train": 24, "val": 6}] * 5
    assert facts["splits"]["test"]["images"] == 2
    assert {"train/a/0.png", "val/b/1.png"} < set(names(data.val))
    for fold in map(data.fold, range(5)):
        assert np.bincount(fold.val.labels).tolist() == [4, 2]
        assert fold.mean == pytest.approx(fold.train.images.mean(axis=(0, 2, 3)) / 255, abs=1e-6)
    others = opened(root, folds=5, seed=1), opened(root, folds=5, fraction=0.5), opened(root, folds=3), opened(root)
    assert len({each.fingerprint for each in (data, *others, *data.folds)}) == 10
    assert opened(root, folds=5).fingerprint == data.fingerprint
    assert data.fold(None) is data


def test_groups_of_one_class_are_spread_evenly(tmp_path):
    labels = np.repeat(np.arange(60) < 10, 5)
    data = opened(patients(tmp_path / "data.npz", [5] * 60, train_labels=labels), folds=5)
    assert [np.bincount(data.fold(i).val.labels).tolist() for i in range(5)] == [[50, 10]] * 5


def test_copies_stay_in_one_fold(tmp_path):
    root = clothes(tmp_path)
    for at in range(8):
        image = Image.open(root / f"train/top/{at}.png")
        save(root / f"train/top/{at}.same.png", image)
        for side in (56, 84):
            save(root / f"train/top/{at}.{side}.png", image.resize((side, side), Image.Resampling.BICUBIC))

    def apart(**changes):
        data = opened(root, folds=5, image_size=28, **changes)
        places = {(name.split(".")[0], i) for i in range(5) for name in names(data.fold(i).val)}
        return len(places) - 90

    assert apart() == apart(cache_bytes=1) == 0 < apart(duplicates="exact")


@pytest.mark.parametrize("eval_crop", [1, 0.75])
def test_a_streamed_fold_trains_as_a_cached_one(tmp_path, eval_crop):
    root = clothes(tmp_path)
    cached, streamed = (
        open_dataset(spec(root, folds=3, eval_crop=eval_crop, cache_bytes=room), cropped=True) for room in (10**9, 1)
    )
    assert streamed.streamed and not cached.streamed and cached.fingerprint == streamed.fingerprint
    cached, streamed = (pickle.loads(pickle.dumps(each)).fold(1) for each in (cached, streamed))
    assert accuracy(cached) == accuracy(streamed)
    assert streamed.originals is streamed.train
    assert cached.originals.images.tolist() == streamed.train.images.tolist()
    assert len(cached.original_sizes) == len(cached.train)


def test_images_are_decoded_once_and_held_once_and_the_test_split_is_not_read(tmp_path, monkeypatch):
    root = folder(tmp_path, {"a": 25, "b": 25}, (64, 64, 3))
    read = watch_reading(monkeypatch)
    data = opened(root, folds=10, image_size=64, test_fraction=0.2)
    assert len(read) == len(set(read)) == 40
    assert len(pickle.dumps(data)) < 1.1 * data.train.images.nbytes


@pytest.mark.parametrize(
    ("sizes", "labels", "message"),
    [
        ([4] * 3, [0, 1] * 6, "has 3 values of patient_id, too few for 4"),
        ([2] * 6, [0] * 10 + [1] * 2, "all images of '1'"),
    ],
)
def test_too_few_groups_are_refused(tmp_path, sizes, labels, message):
    with pytest.raises(InputError, match=message):
        opened(patients(tmp_path / "data.npz", sizes, train_labels=labels), folds=4)


def test_a_rare_class_gets_a_notice(tmp_path):
    opened(folder(tmp_path, {"a": 10, "b": 3}), (notices := []).append, folds=5)
    assert any("validate on no image of 'b'" in notice for notice in notices)


@pytest.mark.parametrize("changes", [{"train_on_val": True}, {"val_fraction": 0.3}])
def test_folds_exclude_other_ways_to_validate(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        spec("x", folds=5, **changes)


def test_the_held_out_test_split_is_the_same_however_the_rest_is_split(tmp_path):
    root = folder(tmp_path, {"train/a": 20, "train/b": 10, "val/a": 2, "val/b": 2})
    ways = [
        spec(root, test_fraction=0.2, **each) for each in ({}, {"folds": 3}, {"fraction": 0.5, "train_on_val": True})
    ]
    tests = [open_test(each, open_dataset(each)) for each in ways]
    assert len({test.fingerprint for test in tests}) == 1
    assert np.bincount(tests[0].labels).tolist() == [4, 2]
    save(root / "test/a/0.png", noise(99))
    with pytest.raises(InputError, match="has a test split of its own"):
        open_dataset(ways[0])


def test_names_and_ids_survive_the_labels_file(tmp_path):
    folder(tmp_path, {"é": 8})
    rows = [f"é/{at}.png,{'ab'[at % 2]},Zoë {at // 2}" for at in range(8)]
    data = opened(sheet(tmp_path / "labels.csv", "path,label,patient_id", rows), folds=2)
    PredictionFiles(tmp_path).write_labels("f", labels_of_split(data.val))
    found = PredictionFiles(tmp_path).labels("f")
    assert dict(zip(found.names, found.group_names, strict=True)) == {
        f"é/{at}.png": f"Zoë {at // 2}" for at in range(8)
    }
    assert found.digests.dtype == np.uint64 and found.digests.tolist() == data.val.digests.tolist()


def test_images_without_files_of_their_own_go_by_their_rows(tmp_path):
    data = opened(as_parquet(clothes(tmp_path / "files"), tmp_path / "parquet"), folds=2)
    assert set(names(data.val)) == {f"train-0000{n}-of-00002.parquet/row-{row}" for n in (0, 1) for row in range(45)}
    datasets = {"train": [(noise(at), at % 2) for at in range(6)], "val": [(noise(9, (9, 9, 3)), 1)]}
    data = open_dataset(spec("x", folds=2), datasets=datasets)
    assert set(names(data.val)) == {"val[0]", *(f"train[{row}]" for row in range(6))}


@pytest.mark.parametrize("cache_bytes", [10**9, 1])
def test_arrays_of_two_sizes_are_pooled(tmp_path, cache_bytes):
    path = npz(tmp_path / "data.npz", val_images=noise(1, (7, 12, 12)))
    data = open_dataset(spec(path, folds=3, cache_bytes=cache_bytes), cropped=True)
    assert len(data.fold(0).originals) == 20
    assert accuracy(data.fold(0)) == accuracy(opened(path, folds=3).fold(0))


def test_a_picture_with_two_labels_is_in_no_fold(tmp_path):
    root = folder(tmp_path, {"a": 6, "b": 6})
    save(root / "b/again.png", Image.open(root / "a/0.png"))
    assert len(held := names(opened(root, folds=2).val)) == 11 and not {"a/0.png", "b/again.png"} & set(held)
