"""What a model is scored by. Each metric is a fraction, and higher is better.

A metric gives one value per image: the score, plus that image's influence on it. So their mean is the score, and their
spread shows how it would vary on other images.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from ablate.registry import METRICS
from ablate.store.predictions import FEW_CLASSES, Predictions
from ablate.store.records import Manifest, Scores

ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Metric:
    name: str
    title: str  # of a column
    noun: str  # in a sentence
    meaning: str
    guessing: Callable[[Sequence[int]], float]  # its score without looking, from the images of each class present
    by_class: bool = True  # every class counts the same, so an image of a rare one counts for more


def _one_class_in_all(counts: Sequence[int]) -> float:
    return 1 / len(counts)


FACTS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "Accuracy", "accuracy", "top-1", lambda counts: max(counts) / sum(counts), by_class=False),
        Metric("balanced_accuracy", "Balanced accuracy", "balanced accuracy", "mean recall", _one_class_in_all),
        Metric("macro_f1", "Macro-F1", "macro-F1", "the classes' mean F1", _one_class_in_all),
        Metric("auc", "AUC", "AUC", "the mean one-against-the-rest ROC area", lambda counts: 0.5),
    )
}


def metric_of(manifest: Manifest) -> Metric:
    return FACTS[manifest.metric]


def guessing_score(manifest: Manifest) -> float | None:
    """On validation. None for a run that did not count its classes."""
    counts = [count for count in manifest.data.val_counts if count]
    return metric_of(manifest).guessing(counts) if counts else None


def accuracy(labels: np.ndarray, predictions: Predictions) -> np.ndarray:
    return (predictions.predicted == labels).astype(float)


def balanced_accuracy(labels: np.ndarray, predictions: Predictions) -> np.ndarray:
    counts, correct = np.bincount(labels), accuracy(labels, predictions)
    weights = len(labels) / (np.count_nonzero(counts) * counts[labels])
    score = np.mean(weights * correct)
    # Measured from the score and not from the class's recall, or a class of one image would seem certain.
    return score + weights * (correct - score)


def macro_f1(labels: np.ndarray, predictions: Predictions) -> np.ndarray:
    """Over the classes that occur or are predicted, as in scikit-learn."""
    predicted, correct = predictions.predicted.astype(int), accuracy(labels, predictions)
    mentions = np.bincount(np.concatenate([labels, predicted]))
    f1 = 2 * np.bincount(labels, correct, len(mentions)) / mentions.clip(1)
    influence = (2 * correct - f1[labels]) / mentions[labels] - f1[predicted] / mentions[predicted]
    return (f1.sum() + len(labels) * influence) / np.count_nonzero(mentions)


def auc(labels: np.ndarray, predictions: Predictions) -> np.ndarray:
    return predictions.auc


def _auc_values(labels: np.ndarray, logits: np.ndarray, normalisers: np.ndarray) -> np.ndarray:
    """DeLong's placements, for each class that occurs against the rest. With one class alone, a half."""
    if len(classes := np.unique(labels)) < 2:
        return np.full(len(labels), 0.5)
    values = np.zeros(len(labels))
    for label in classes:
        inside, scores = labels == label, logits[:, label] - normalisers
        order, own = np.argsort(scores), scores[inside]
        ranked, rest = scores[order], len(labels) - len(own)
        # Only the class's own few scores are looked up. A tie counts half, so each has a rank from either side.
        ranks = _ranks(own, ranked)
        above = (ranks.sum(0) - _ranks(own, np.sort(own)).sum(0)) / (2 * rest)
        below = np.empty(len(labels))
        below[order] = 1 - np.bincount(ranks.ravel(), minlength=len(labels) + 1)[:-1].cumsum() / (2 * len(own))
        area = above.mean()
        placements = area + (below - area) * len(labels) / rest
        placements[inside] = area + (above - area) * len(labels) / len(own)
        values += placements
    return values / len(classes)


def _ranks(values: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    """[2, values]: how many of the `ranked` lie below each, without ties and with them."""
    return np.stack([ranked.searchsorted(values, "left"), ranked.searchsorted(values, "right")])


def predictions_from(labels: np.ndarray, logits: np.ndarray, with_auc: bool = True) -> Predictions:
    """AUC sorts the images once for each class, which for ImageNet's takes over a second."""
    parts = (logits[start : start + ROWS_AT_ONCE].astype(float) for start in range(0, len(logits), ROWS_AT_ONCE))
    normalisers = np.concatenate([logsumexp(part, axis=1) for part in parts])
    areas = _auc_values(labels, logits, normalisers) if with_auc else np.zeros(0)
    probabilities = np.exp(logits - normalisers[:, None]) if logits.shape[1] <= FEW_CLASSES else None
    return Predictions(logits.argmax(1), np.exp(logits.max(1) - normalisers), areas, probabilities)


def all_scores(labels: np.ndarray, predictions: Predictions) -> Scores:
    # Rounded, or the order in which their images were summed would tell equal scores apart. Top-1's sum is exact.
    values = {name: entry(labels, predictions) for name, entry in METRICS.items()}
    scores = {name: round(float(each.mean()), 12) for name, each in values.items() if len(each)}
    return scores | {"accuracy": float(accuracy(labels, predictions).mean())}
