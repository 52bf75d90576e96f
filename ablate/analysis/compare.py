"""`ablate.compare`: is an arm better than the baseline, or was it lucky?"""

from collections.abc import Hashable
from dataclasses import asdict
from typing import Any, get_args

import numpy as np
import pandas as pd

from ablate.analysis.inference import DEFAULT_ALPHA, DEFAULT_MARGIN, Finding, Sample, judge
from ablate.errors import InputError, suggest
from ablate.store.records import Status

WIDEST_MARGIN = 0.2  # anything wider is points given as a fraction, and would make every arm equivalent


def compare(
    results: Any, baseline: Hashable, *, margin: float | None = None, alpha: float = DEFAULT_ALPHA
) -> pd.DataFrame:
    """Compare each arm's accuracy over seeds with the baseline's.

    `results` is a DataFrame, or anything that makes one, with the columns `arm`, `seed` and `accuracy`. A NaN
    accuracy is a diverged seed, unless a `status` column says otherwise. Accuracies are fractions or percentages;
    `margin`, the widest gap that counts as equivalent, and the output are in the same unit. The default margin is
    half a point: 0.005 for fractions.

    Returns one row per arm, the baseline first. docs/statistics.md explains the columns and the method.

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
    samples = {arm: _sample(rows, unit) for arm, rows in frame.groupby("arm", sort=False, observed=True)}
    if baseline not in samples:
        raise InputError(f"the baseline {baseline!r} is not an arm; {suggest(baseline, map(str, samples))}")
    others = [arm for arm in samples if arm != baseline]
    contrasts = [[(1.0, samples[arm]), (-1.0, samples[baseline])] for arm in others]
    findings = [Finding(0.0, verdict="baseline")]
    findings += judge(contrasts, DEFAULT_MARGIN if margin is None else margin / unit, alpha)
    rows = [summary_row(arm, samples[arm], f) for arm, f in zip([baseline, *others], findings, strict=True)]
    table = pd.DataFrame(rows).astype({"seeds_needed": "Int64"})
    table[["mean", "std", "difference", "low", "high"]] *= unit
    return table


def summary_row(arm: Hashable, sample: Sample, finding: Finding) -> dict[str, Any]:
    counts = {"n": sample.n, "diverged": sample.diverged, "unfinished": sample.unfinished}
    return {"arm": arm, **counts, "mean": sample.mean, "std": sample.std, **asdict(finding)}


def _checked(results: Any) -> pd.DataFrame:
    try:
        frame = pd.DataFrame(results).reset_index(drop=True)
    except (ValueError, TypeError) as error:
        raise InputError(f"results must be a table with the columns arm, seed and accuracy: {error}") from error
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


def _unit(accuracy: pd.Series) -> int:
    """1 for fractions, 100 for percentages."""
    if not accuracy.between(0, 100).all():
        raise InputError("accuracy must be a fraction from 0 to 1, or a percentage from 0 to 100")
    if not (accuracy > 1).any():
        return 1
    if accuracy.between(0, 1, inclusive="neither").any():
        raise InputError("some accuracies look like fractions and others like percentages; give all as fractions")
    return 100


def _sample(rows: pd.DataFrame, unit: int) -> Sample:
    status = rows["status"].to_numpy()
    values = rows["accuracy"].to_numpy()[status == "complete"] / unit
    diverged = int((status == "diverged").sum())
    return Sample(tuple(values.tolist()), diverged, len(rows) - len(values) - diverged)
