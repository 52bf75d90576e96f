"""What a model is scored by. Each metric is a fraction, and higher is better."""

from dataclasses import dataclass

import numpy as np

from ablate.registry import METRICS
from ablate.store.records import Manifest


@dataclass(frozen=True)
class Metric:
    name: str
    title: str  # of a column
    noun: str  # in a sentence
    meaning: str


WORDS = {"accuracy": ("Accuracy", "accuracy", "top-1")}


def metric_of(manifest: Manifest) -> Metric:
    return Metric(manifest.metric, *WORDS[manifest.metric])


def accuracy(labels: np.ndarray, logits: np.ndarray) -> float:
    return float((logits.argmax(1) == labels).mean())


def all_scores(labels: np.ndarray, logits: np.ndarray) -> dict[str, float]:
    return {name: entry(labels, logits) for name, entry in METRICS.items()}
