"""`ablate.compare`: is an arm better than the baseline, or was it lucky?"""

from collections.abc import Hashable
from dataclasses import asdict
from typing import Any, get_args

import numpy as np
import pandas as pd

from ablate.analysis.stats.advice import verdicts_with_advice
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.images import ImageEffects
from ablate.analysis.stats.intervals import Comparison
from ablate.analysis.stats.looks import DEFAULT_ALPHA, DEFAULT_MARGIN, Rules
from ablate.analysis.stats.samples import Sample
from ablate.analysis.stats.verdicts import trouble
from ablate.errors import InputError, suggest
from ablate.store.records import Status

ROUNDING = 0.0051  # of a score that is given to two decimals
WIDEST_MARGIN = 0.2  # anything wider is points given as a fraction, and would make every arm equivalent


def compare(
    results: Any, baseline: Hashable, *, margin: float | None = None, alpha: float = DEFAULT_ALPHA, groups: Any = None
) -> pd.DataFrame:
    """Compare each arm's score over seeds with the baseline's. docs/statistics.md explains the method.

    Args:
        results: A DataFrame, or anything that makes one, with the columns `arm`, `seed` and `accuracy`, in fractions
            or percentages. A `score` column is compared in its place. NaN is a diverged seed, unless a `status`
            column says otherwise. With a `correct` column, which holds each run's 0 or 1 for every image in one order,
            intervals cover the images too, and `accuracy` may be left out.
        baseline: The arm that the others are compared with.
        margin: The widest gap that counts as equivalent, in the unit of the scores. By default half a point.
        alpha: The chance allowed for any false `better` or `worse`.
        groups: Each image's patient, video or the like, in the order of `correct`.

    Returns:
        One row per arm, the baseline first, in the unit of the scores.

    >>> runs = [{"arm": "swin", "seed": 0, "accuracy": 0.7801}, {"arm": "mlp", "seed": 0, "accuracy": 0.7834}]
    >>> compare(runs, baseline="swin").verdict.tolist()
    ['baseline', 'inconclusive']
    """
    frame = _checked(results)
    unit = _unit(frame["accuracy"].dropna())
    if margin is not None and not 0 <= margin <= WIDEST_MARGIN * unit:
        raise InputError(
            f"margin is {margin}, but must be from 0 to {WIDEST_MARGIN * unit:g}. "
            f"It has the unit of the accuracies, so half a point is {DEFAULT_MARGIN * unit:g}."
        )
    if not 0 < alpha < 1:
        raise InputError(f"alpha is {alpha}, but must be between 0 and 1, such as 0.05")
    groups = _checked_images(frame, unit, groups)
    samples = {
        arm: _sample(str(arm), rows, unit, groups) for arm, rows in frame.groupby("arm", sort=False, observed=True)
    }
    if baseline not in samples:
        raise InputError(f"the baseline {baseline!r} is not an arm; {suggest(baseline, map(str, samples))}")
    others = [arm for arm in samples if arm != baseline]
    contrasts = [Contrast([(1.0, samples[arm]), (-1.0, samples[baseline])]) for arm in others]
    comparisons = [Comparison(0.0, verdict="baseline", note=trouble(samples[baseline]))]
    comparisons += verdicts_with_advice(contrasts, Rules(DEFAULT_MARGIN if margin is None else margin / unit, alpha))
    rows = [summary_row(arm, samples[arm], f) for arm, f in zip([baseline, *others], comparisons, strict=True)]
    table = pd.DataFrame(rows).astype({"seeds_needed": "Int64", "images_needed": "Int64", "groups_needed": "Int64"})
    table[["mean", "std", "difference", "low", "high"]] *= unit
    return table


def summary_row(arm: Hashable, sample: Sample, comparison: Comparison) -> dict[str, Any]:
    counts = {"n": sample.n, "diverged": sample.diverged, "unfinished": sample.unfinished}
    return {"arm": arm, **counts, "mean": sample.mean, "std": sample.std, **asdict(comparison), "failed": sample.failed}


def _checked(results: Any) -> pd.DataFrame:
    try:
        frame = pd.DataFrame(results).reset_index(drop=True)
    except (ValueError, TypeError) as error:
        raise InputError(f"results must be a table with the columns arm, seed and accuracy: {error}") from error
    if "correct" in frame:
        frame["correct"] = pd.Series(list(map(_zeros_and_ones, frame["correct"])), dtype=object)
    if "score" in frame:
        frame["accuracy"] = frame["score"]
    elif "correct" in frame and "accuracy" not in frame:
        frame["accuracy"] = [np.nan if correct is None else correct.mean() for correct in frame["correct"]]
    if missing := [name for name in ("arm", "seed", "accuracy") if name not in frame]:
        raise InputError(f"results need the columns arm, seed and accuracy, and lack {', '.join(missing)}")
    if frame["arm"].isna().any():
        raise InputError("some results have no arm")
    if len(repeats := frame[frame.duplicated(["arm", "seed"])]):
        arm, seed = repeats["arm"].iloc[0], repeats["seed"].iloc[0]
        raise InputError(f"arm {arm} has seed {seed} more than once; a repeat is not independent evidence")
    try:
        accuracy = pd.to_numeric(frame["accuracy"]).astype(float)
    except (ValueError, TypeError) as error:
        raise InputError(f"accuracy must hold numbers, or NaN for a seed that diverged: {error}") from error
    status = frame["status"] if "status" in frame else pd.Series("complete", index=frame.index)
    if unknown := [value for value in status.unique() if value not in get_args(Status)]:
        raise InputError(f"unknown status {unknown[0]!r}; {suggest(unknown[0], get_args(Status))}")
    status = status.astype(object).mask((status == "complete") & ~np.isfinite(accuracy), "diverged")
    return frame.assign(status=status, accuracy=accuracy.where(status == "complete"))


def _zeros_and_ones(cell: Any) -> np.ndarray | None:
    if cell is None or cell is pd.NA or (isinstance(cell, float) and np.isnan(cell)):
        return None
    try:
        values = np.asarray(cell, float)
    except (ValueError, TypeError):
        values = np.zeros(0)
    if values.ndim != 1 or not len(values) or not np.isin(values, (0, 1)).all():
        raise InputError(f"each cell of `correct` must be a list or array with 0 or 1 for each image, not {cell!r:.60}")
    return values


def _checked_images(frame: pd.DataFrame, unit: int, groups: Any) -> np.ndarray | None:
    """Returns the groups as numbers."""
    if "correct" not in frame:
        if groups is not None:
            raise InputError("groups are of images, so they need a `correct` column")
        return None
    lengths = set()
    for run in frame[frame["status"] == "complete"].itertuples():
        which = f"arm {run.arm}, seed {run.seed}"
        if run.correct is None:
            raise InputError(f"{which} has a score and no `correct`; give it for every complete run, or for none")
        if abs(run.correct.mean() - run.accuracy / unit) > ROUNDING:
            raise InputError(
                f"{which} has the score {run.accuracy:g}, but {run.correct.mean():.2%} in `correct`, which serves "
                "top-1 alone. For another metric of a run, see load_run(...).table"
            )
        lengths.add(len(run.correct))
    if len(lengths := lengths | (set() if groups is None else {len(groups)})) > 1:
        what = "`correct`" if groups is None else "`correct` and groups"
        raise InputError(f"{what} must cover the same images, but have the lengths {sorted(lengths)}")
    if groups is None:
        return None
    numbers = pd.factorize(np.asarray(groups, object))[0]
    return np.where(numbers < 0, -1 - np.arange(len(numbers)), numbers)  # an image with no group is one of its own


def _unit(accuracy: pd.Series) -> int:
    """1 for fractions, 100 for percentages."""
    if not accuracy.between(0, 100).all():
        raise InputError("accuracy must be a fraction from 0 to 1, or a percentage from 0 to 100")
    if not (accuracy > 1).any():
        return 1
    if accuracy.between(0, 1, inclusive="neither").any():
        raise InputError("some accuracies look like fractions and others like percentages; give all as fractions")
    return 100


def _sample(name: str, rows: pd.DataFrame, unit: int, groups: np.ndarray | None) -> Sample:
    complete = rows[rows["status"] == "complete"]
    diverged, failed = (int((rows["status"] == status).sum()) for status in ("diverged", "failed"))
    images = ImageEffects.of(complete["correct"], groups) if "correct" in rows and len(complete) else None
    values = tuple((complete["accuracy"] / unit).tolist())
    return Sample(values, diverged, len(rows) - len(values) - diverged, failed, name, lambda: images)
