"""What `metric: auto` and `train.class_weights: auto` mean for a study's data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ablate.console import notify
from ablate.data.dataset import Dataset
from ablate.study.study import Study

# Both are the largest class of the training split over the smallest.
UNEVEN = 2.0
WORTH_WEIGHING = 1.1
WEIGHED_FOR = ("balanced_accuracy", "macro_f1")  # AUC judges a ranking, which the classes' weights hardly move


def _imbalance(dataset: Dataset) -> float:
    counts = np.bincount(dataset.train.labels)
    return float(counts.max() / counts.min())


def with_scoring(study: Study, dataset: Dataset, among: Sequence[Dataset] = ()) -> Study:
    """The data sets that it is `among` share one metric, so that the most uneven decides."""
    ratio, spec, deciding = _imbalance(dataset), study.spec, max(among or [dataset], key=_imbalance)
    auto_metric = "balanced_accuracy" if _imbalance(deciding) > UNEVEN else "accuracy"
    metric = auto_metric if spec.metric == "auto" else spec.metric
    auto_weights = "balanced" if metric in WEIGHED_FOR and ratio > WORTH_WEIGHING else "none"
    weights = auto_weights if spec.train.class_weights == "auto" else spec.train.class_weights
    if spec.metric == "auto" and dataset is deciding:
        why = f"the largest class has {ratio:.3g} times the training images of the smallest"
        choice = f"balanced accuracy, as {why}" if ratio > UNEVEN else "top-1 accuracy, as the classes are roughly even"
        weighing = " Training weighs the classes to match." if weights == "balanced" else ""
        notify(f"The metric is {choice}.{weighing}")
    train = spec.train.model_copy(update={"class_weights": weights})
    return replace(study, spec=spec.model_copy(update={"train": train}), metric=metric, auto_weights=auto_weights)
