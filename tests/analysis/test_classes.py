"""Predictions by image and by class, of trials with folds on a run's second data set."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import confusion_matrix

from ablate.analysis.classes import beats_shuffling, confusion_of, predictions_frame
from ablate.analysis.metrics import all_scores, predictions_from
from ablate.errors import InputError
from ablate.store.folder import RunFolder
from ablate.store.folds import joined
from ablate.store.predictions import PredictionFiles, SplitLabels, encode
from ablate.store.records import Fold
from tests.studies import ROOT

CLASSES = ["ant", "bee", "cat"]
ROWS = {"fold0": np.arange(12), "fold1": np.arange(12, 30), "noise": np.arange(30, 36)}
LOGITS = np.random.default_rng(0).normal(size=(36, 3)) + 2.5 * np.eye(3)[np.arange(36) % 3]


@pytest.fixture
def snapshot(tmp_path):
    old, files = RunFolder(ROOT / "tests/fixtures/format-1/run").read(), PredictionFiles(tmp_path)
    said = {name: predictions_from(rows % 3, LOGITS[rows]) for name, rows in ROWS.items()}
    scores = {name: all_scores(rows % 3, said[name]) for name, rows in ROWS.items()}
    for name, rows in ROWS.items():
        paths, ids = np.array([f"{row}.png" for row in rows]), np.array([f"P{row // 2}" for row in rows])
        files.write_labels(name, SplitLabels(rows % 3, rows // 2, rows.astype(np.uint64), paths, ids))
    folds = [Fold(fingerprint=f"fold{at}", train_images=1, val_images=1, mean=[0], std=[1]) for at in (0, 1)]
    data = old.manifest.data.model_copy(update={"classes": CLASSES, "folds": folds, "fingerprint": "second"})
    part = {"data": data, "other_tests": {"noisy": "noise"}, "settings": {"tests": {"noisy": "", "later": ""}}}
    manifest = old.manifest.model_copy(update={"datasets": {"second": old.manifest.data_part.model_copy(update=part)}})
    records = []
    for at in (0, 1):
        files.trial_file(at).write_bytes(encode({"val": said[f"fold{at}"], "test-noise": said["noise"]}))
        fields = {"trial": at, "fold": at, "dataset": "second", "status": "complete", "scores": scores[f"fold{at}"]}
        records.append(old.records[0].model_copy(update=fields | {"other_test_scores": {"noise": scores["noise"]}}))
    return replace(old, manifest=manifest, records=records, predictions=PredictionFiles(tmp_path))


@pytest.mark.parametrize(("split", "name"), [("val", "fold1"), ("noisy", "noise")])
def test_each_image_has_its_path_its_group_and_every_probability(snapshot, split, name):
    frame, rows = predictions_frame(snapshot, 1, split), ROWS[name]
    assert frame.path.tolist() == [f"{row}.png" for row in rows]
    assert frame.group.tolist() == [f"P{row // 2}" for row in rows]
    assert frame.label.tolist() == [CLASSES[row % 3] for row in rows] and set(frame.fold) == {1}
    probabilities = frame[[f"probability_{each}" for each in CLASSES]]
    np.testing.assert_allclose(probabilities, softmax(LOGITS[rows], axis=1), atol=1e-3)


@pytest.mark.parametrize(("split", "message"), [("later", "not scored on the test set later"), ("x", "noisy or later")])
def test_a_split_without_predictions_is_explained(snapshot, split, message):
    with pytest.raises(InputError, match=message):
        predictions_frame(snapshot, 0, split)


def test_joined_folds_are_counted_together(snapshot):
    trials = [joined(snapshot.records, 2)]
    confusion = confusion_of(snapshot, trials)
    assert (confusion.classes, confusion.seeds) == (CLASSES, 1)
    assert confusion.counts == confusion_matrix(np.arange(30) % 3, LOGITS[:30].argmax(1)).tolist()
    assert beats_shuffling(snapshot, trials, 0.001, 1)
    assert not beats_shuffling(snapshot, snapshot.records[:1], 0.001, 1)
    snapshot.predictions.trial_file(1).unlink()
    assert confusion_of(snapshot, trials) is None and not beats_shuffling(snapshot, trials, 0.05, 1)


def test_a_file_that_lacks_a_test_set_is_not_whole(snapshot):
    files, record = snapshot.predictions, snapshot.records[0]
    assert files.is_whole(record, "fold0")
    assert not files.is_whole(record.model_copy(update={"other_test_scores": {"other": {}}}), "fold0")


def test_many_classes_keep_one_probability():
    assert predictions_from(np.arange(20), np.eye(20)).probabilities.shape == (20, 20)
    assert predictions_from(np.arange(21), np.eye(21)).probabilities is None
