"""Other searches on a table of trained models. BoTorch and Syne Tune are the extra `benchmarks`.

Each returns the epochs that it trained of each model. A budget of 1 is the full training of a model of mean FLOPs.
"""

import datetime
import warnings
from collections.abc import Iterator
from itertools import islice

import moocore
import numpy as np
import pandas as pd

from benchmarks.replay import Trained, recorded_runs
from benchmarks.search.tables import TabularBenchmark

FIRST_RANDOM = 5
SCORED = 500  # random untried models, and as many nearest the front, that qLogNEHVI chooses among


def _curves(table: TabularBenchmark, seed: int) -> np.ndarray:
    return table.curves[np.arange(len(table.models)), recorded_runs(table, seed)]


def _epoch_prices(table: TabularBenchmark) -> np.ndarray:
    return table.flops / table.flops.mean() / table.curves.shape[2]


def one_epoch_then_the_best(table: TabularBenchmark, seed: int, budget: float) -> Trained:
    """Up to half of the budget gives random models one epoch. The rest finishes them, front by front."""
    prices, epochs, rng = _epoch_prices(table), table.curves.shape[2], np.random.default_rng(seed)
    rows = rng.permutation(len(table.models))
    rows = rows[prices[rows].cumsum() <= budget / 2]
    ranks = moocore.pareto_rank(np.column_stack([table.flops[rows], -_curves(table, seed)[rows, 0]]))
    trained, left = dict.fromkeys(rows.tolist(), 1), budget - prices[rows].sum()
    for row in rows[np.argsort(ranks, kind="stable")].tolist():
        if (rest := prices[row] * (epochs - 1)) <= left:
            trained[row], left = epochs, left - rest
    return trained


def mo_asha(table: TabularBenchmark, seed: int, budget: float) -> Trained:
    """Syne Tune's, with its own defaults, on random models."""
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.scheduler import SchedulerDecision
    from syne_tune.optimizer.schedulers.multiobjective.moasha import MOASHA

    curves, prices, epochs = _curves(table, seed), _epoch_prices(table), table.curves.shape[2]
    scheduler = MOASHA({}, metrics=["error", "log_flops"], time_attr="epoch", max_t=epochs, random_seed=seed)
    trained: Trained = {}
    for row in np.random.default_rng(seed).permutation(len(table.models)).tolist():
        if prices[row] * epochs > budget:
            continue
        scheduler.on_trial_add(trial := Trial(row, {}, datetime.datetime.now()))
        for epoch in range(1, epochs + 1):
            trained[row], budget = epoch, budget - prices[row]
            result = {"epoch": epoch, "error": 100 - curves[row, epoch - 1], "log_flops": np.log(table.flops[row])}
            if scheduler.on_trial_result(trial, result) == SchedulerDecision.STOP:
                break
    return trained


def _features(table: TabularBenchmark) -> np.ndarray:
    """From 0 to 1: a number by its rank, a word one-hot, and last the log FLOPs."""
    frame = pd.DataFrame(table.models, columns=table.factors)
    numbers = frame.select_dtypes("number").rank(method="dense")
    columns = np.column_stack([pd.get_dummies(frame.assign(**numbers)).to_numpy(float), np.log(table.flops)])
    return (columns - columns.min(axis=0)) / np.ptp(columns, axis=0).clip(1e-12)


def qlognehvi(table: TabularBenchmark, seed: int) -> Iterator[int]:
    """BoTorch's, with a Gaussian process of the accuracy and the log cost as a known objective: the rows in order."""
    import torch
    from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
    from botorch.acquisition.multi_objective.objective import GenericMCMultiOutputObjective
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.sampling import SobolQMCNormalSampler
    from gpytorch.mlls import ExactMarginalLogLikelihood

    def with_cheapness(samples: torch.Tensor, X: torch.Tensor) -> torch.Tensor:
        return torch.cat([samples, -X[..., -1:].expand_as(samples)], dim=-1)

    torch.manual_seed(seed)
    features, scores = torch.tensor(_features(table)), torch.tensor(_curves(table, seed)[:, -1:])
    rng, objective = np.random.default_rng(seed), GenericMCMultiOutputObjective(with_cheapness)
    tried = rng.permutation(len(features))[:FIRST_RANDOM].tolist()
    yield from tried
    while len(untried := np.setdiff1d(np.arange(len(features)), tried)):
        if len(untried) > 2 * SCORED:
            front = np.array(tried)[moocore.is_nondominated(np.column_stack([table.flops[tried], -scores[tried]]))]
            nearest = torch.cdist(features[untried], features[front]).min(dim=1).values.argsort()[:SCORED]
            untried = np.union1d(untried[nearest], rng.choice(untried, SCORED))
        with warnings.catch_warnings(action="ignore"):
            process = SingleTaskGP(features[tried], scores[tried])
            fit_gpytorch_mll(ExactMarginalLogLikelihood(process.likelihood, process))
            sampler = SobolQMCNormalSampler(torch.Size([32]))
            worst = [float(scores[tried].min() - 0.1 * scores[tried].std()), -1.03]
            gain = qLogNoisyExpectedHypervolumeImprovement(
                process, worst, features[tried], sampler, objective, prune_baseline=True
            )
            with torch.no_grad():
                tried.append(int(untried[gain(features[untried, None]).argmax()]))
        yield tried[-1]


def whole_trials(table: TabularBenchmark, rows: Iterator[int], trials: int | None, budget: float | None) -> Trained:
    """The first of `rows`, as far as a limit allows."""
    trained, left = {}, budget or np.inf
    for row in islice(rows, trials):
        if (left := left - table.flops[row] / table.flops.mean()) < 0:
            break
        trained[row] = table.curves.shape[2]
    return trained
