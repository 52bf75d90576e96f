import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics

from ablate.analysis.metrics import FACTS, all_scores, predictions_from
from ablate.registry import METRICS
from ablate.store.predictions import PredictionFiles, Predictions, RecordedPredictions, encode


def by_scikit_learn(labels, logits):
    predicted, probabilities = logits.argmax(1), softmax(logits.astype(float), axis=1)
    areas = [metrics.roc_auc_score(labels == label, probabilities[:, label]) for label in np.unique(labels)]
    return {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
        "auc": np.mean(areas),
    }


def drawn(rng, images, shares, skill=1.5):
    labels = rng.choice(len(shares), images, p=np.divide(shares, sum(shares)))
    return labels, (rng.normal(size=(images, len(shares))) + skill * np.eye(len(shares))[labels]).astype(np.float32)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@settings(max_examples=30)
@given(st.integers(0, 1000), st.lists(st.integers(0, 30), max_size=5), st.booleans())
def test_each_metric_equals_scikit_learns(seed, shares, ties):
    labels, logits = drawn(np.random.default_rng(seed), 80, [20, *shares, 20])
    logits = logits[np.arange(80) % 7] if ties else logits
    assert all_scores(labels, predictions_from(labels, logits)) == pytest.approx(by_scikit_learn(labels, logits))


@pytest.mark.parametrize("metric", METRICS)
def test_the_values_of_images_tell_how_a_score_varies_between_splits(metric):
    rng = np.random.default_rng(0)
    splits = (drawn(rng, 600, [10, 4, 1]) for _ in range(300))
    values = np.array([METRICS[metric](labels, predictions_from(labels, logits)) for labels, logits in splits])
    assert values.std(1).mean() / np.sqrt(600) == pytest.approx(values.mean(1).std(), rel=0.12)


@pytest.mark.parametrize("metric", METRICS)
def test_the_score_of_guessing_is_that_of_the_better_dummy(metric):
    rng, shares = np.random.default_rng(0), np.array([0.7, 0.2, 0.1])
    labels = rng.choice(3, 20_000, p=shares)
    dummies = np.zeros(len(labels), int), rng.choice(3, len(labels), p=shares)
    best = max(by_scikit_learn(labels, np.eye(3)[guesses])[metric] for guesses in dummies)
    assert FACTS[metric].guessing(np.bincount(labels)) == pytest.approx(best, abs=0.01)


def test_a_thousand_trials_of_imagenets_size_take_under_a_gigabyte(tmp_path):
    rng, files = np.random.default_rng(0), PredictionFiles(tmp_path)
    kept = Predictions(rng.integers(1000, size=50_000), rng.random(50_000), rng.random(50_000))
    files.trial_file(0).write_bytes(encode({"val": kept}))
    assert 1000 * files.trial_file(0).stat().st_size < 0.5e9

    def read(trial, split):
        return files.of(RecordedPredictions(trial, split, "", None, None))

    assert (read(0, "val").predicted == kept.predicted).all()
    assert read(0, "test") is read(1, "val") is None
