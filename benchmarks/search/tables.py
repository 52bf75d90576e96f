"""Tables of trained models, recorded or synthetic, and the regret of a search on one."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution

BUDGETS = 200


@dataclass(frozen=True, eq=False)
class TabularBenchmark:
    """Models, each trained the same number of times. Accuracies are in points, 0 to 100."""

    name: str
    factors: list[str]
    models: list[tuple[Any, ...]]  # one value per factor
    flops: np.ndarray  # [models]
    curves: np.ndarray  # [models, runs, epochs]
    costs: dict[str, np.ndarray] = field(default_factory=dict)  # others than FLOPs, by their column
    lines: np.ndarray | None = None  # [models, runs]: the row of each run in the file

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        columns = zip(self.factors, zip(*self.models, strict=True), strict=True)
        return {factor: CategoricalDistribution(sorted(set(values))) for factor, values in columns}

    @cached_property
    def mean_accuracy(self) -> np.ndarray:
        return self.curves[:, :, -1].mean(axis=1)

    @cached_property
    def _rows(self) -> dict[tuple[Any, ...], int]:
        return {model: row for row, model in enumerate(self.models)}

    def row(self, params: Mapping[str, Any]) -> int | None:
        """None for a combination that the table lacks."""
        return self._rows.get(tuple(params[factor] for factor in self.factors))

    def cost(self, params: Mapping[str, Any]) -> float | None:
        return None if (row := self.row(params)) is None else float(self.flops[row])

    def regret(self, tried: Iterable[int], cost: str = "flops") -> float:
        """How far the best of the rows `tried` is below the table's best, averaged over log-spaced budgets."""
        prices = self.costs.get(cost, self.flops)
        budgets = np.geomspace(np.percentile(prices, 1), prices.max(), BUDGETS)

        def best_within_budgets(rows: np.ndarray) -> np.ndarray:
            rows = rows[np.argsort(prices[rows])]
            best = np.maximum.accumulate(np.r_[self.mean_accuracy.min(), self.mean_accuracy[rows]])
            return best[np.searchsorted(prices[rows], budgets, side="right")]

        possible = best_within_budgets(np.arange(len(self.models)))
        return float(np.mean(possible - best_within_budgets(np.fromiter(tried, dtype=int))))


def load_table(source: str | Path) -> TabularBenchmark:
    """A synthetic table such as `flat` or `flat:3` (with seed 3), NAS-Bench-Macro's JSON, or a CSV of curves."""
    kind, _, seed = str(source).partition(":")
    if kind in SYNTHETIC:
        return SYNTHETIC[kind](str(source), np.random.default_rng(int(seed or 0)))
    path = Path(source)
    return _read_nas_bench_macro(path) if path.suffix == ".json" else _read_curves(path)


def _with_noise(curves: np.ndarray) -> np.ndarray:
    """Each model moves by its own amount, the same in all runs and epochs: a tenth of the spread among models."""
    return curves + np.random.default_rng(0).normal(0, curves[:, :, -1].std() / 10, (len(curves), 1, 1))


# The same models as another data set might score them. Each maps curves to curves.
VARIANTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "plain": lambda curves: curves,
    "doubled": lambda curves: np.maximum(2 * curves - curves.max(), 0),  # each shortfall from the best, down to 0
    "cubed": lambda curves: curves.max() * (curves / curves.max()) ** 3,  # as on a harder data set
    "noisy": _with_noise,
}


def variant(table: TabularBenchmark, kind: str) -> TabularBenchmark:
    name = table.name if kind == "plain" else f"{table.name}, {kind}"
    return replace(table, name=name, curves=VARIANTS[kind](table.curves))


def load_or_exit(source: str, latency: str | None = None) -> TabularBenchmark:
    """For a command: a bad table, or a bad column to take as the `latency`, ends it with one line."""
    try:
        table = load_table(source)
    except (OSError, ValueError) as error:
        raise SystemExit(f"{source}: {str(error).strip()}") from None
    usable = [name for name, costs in table.costs.items() if (costs > 0).all()]
    if latency and latency not in usable:
        raise SystemExit(f"{source}: --latency needs a column of positive costs; it has {', '.join(usable) or 'none'}")
    return table


def _read_nas_bench_macro(path: Path) -> TabularBenchmark:
    entries = dict(sorted(json.loads(path.read_bytes()).items()))
    # The digits name operations. They stay strings, so that no sampler reads an order into them.
    models = [tuple(key) for key in entries]
    return TabularBenchmark(
        path.stem,
        [f"layer_{layer}" for layer in range(len(models[0]))],
        models,
        np.array([entry["flops"] for entry in entries.values()], dtype=float),
        np.array([entry["test_acc"] for entry in entries.values()])[:, :, None],
    )


def _check_numbers(frame: pd.DataFrame, columns: list[str], expected: str, above: float = -np.inf) -> None:
    numbers = frame[columns].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if len(bad := np.argwhere(~(np.isfinite(numbers) & (numbers > above)))):
        row, column = bad[0][0], columns[bad[0][1]]
        found = str(frame.at[row, column]).strip() or "blank"
        raise ValueError(f"{column} is {found} in row {row} (counting from 0); expected {expected}")


def _read_curves(path: Path) -> TabularBenchmark:
    """One row per model and seed: the factors, then `seed`, `flops`, any other costs and `epoch_1` onwards (0 to 1)."""
    frame = pd.read_csv(path, keep_default_na=False)
    epochs = [column for column in frame.columns if column.startswith("epoch_")]
    if frame.empty or not epochs or not {"seed", "flops"} <= set(frame.columns[1:]):
        raise ValueError("expected a header of the factors, then seed, flops and epoch_1 onwards, and a row per run")
    _check_numbers(frame, ["flops"], "a positive number", above=0)
    _check_numbers(frame, epochs, "an accuracy for every epoch")
    factors = list(frame.columns[: frame.columns.get_loc("seed")])
    frame = frame.iloc[frame.groupby(factors, sort=False).ngroup().argsort(kind="stable")]
    if frame.duplicated([*factors, "seed"]).any():
        raise ValueError("expected exactly one row for each model and seed")
    runs = frame.groupby(factors, sort=False)
    frame, models = runs.head(runs.size().min()), runs.head(1)  # as many seeds for every model
    others = frame.drop(columns=[*factors, "seed", "flops", *epochs]).select_dtypes("number")
    return TabularBenchmark(
        path.name.partition(".")[0],
        factors,
        list(models[factors].itertuples(index=False, name=None)),
        models["flops"].to_numpy(float),
        100 * frame[epochs].to_numpy(float).reshape(len(models), -1, len(epochs)),
        {name: models[name].to_numpy(float) for name in others},
        frame.index.to_numpy().reshape(len(models), -1),
    )


def _grid(choices: Sequence[Sequence[Any]]) -> np.ndarray:
    """The index of each choice, for every model: [models, factors]."""
    return np.array(list(itertools.product(*(range(len(values)) for values in choices))))


def _effects(levels: np.ndarray, order: int, rng: np.random.Generator) -> np.ndarray:
    """Random effects of single factors (`order` 1) or of pairs (2), a few large and most small, with variance 1."""
    total = np.zeros(len(levels))
    for factors in itertools.combinations(range(levels.shape[1]), order):
        columns = levels[:, factors]
        total += rng.exponential() * rng.normal(size=columns.max(axis=0) + 1)[tuple(columns.T)]
    return (total - total.mean()) / total.std()


def _with_runs(name: str, choices: Sequence[Sequence[Any]], flops: np.ndarray, runs: np.ndarray) -> TabularBenchmark:
    factors = [f"factor_{index}" for index in range(len(choices))]
    return TabularBenchmark(name, factors, list(itertools.product(*choices)), flops, runs[:, :, None])


def _cells(name: str, rng: np.random.Generator) -> TabularBenchmark:
    """4,096 choices of unordered operations. They interact, and two pairs of them ruin a model."""
    choices = [list("abcd")] * 6
    levels = _grid(choices)
    prices = rng.lognormal(size=(6, 4)) ** 1.5
    flops = 1e6 * (1 + prices[np.arange(6), levels].sum(axis=1))
    size = (np.log(flops) - np.log(flops).mean()) / np.log(flops).std()
    effects = 0.2 * _effects(levels, 1, rng) + 0.12 * _effects(levels, 2, rng) + 0.04 * rng.normal(size=len(levels))
    accuracy = 96 - 8 * np.exp(effects - 0.3 * size)
    for _ in range(2):
        ruined = (levels[:, rng.choice(6, 2, replace=False)] == rng.integers(4, size=2)).all(axis=1)
        accuracy[ruined] = rng.uniform(10, 70, ruined.sum())
    return _with_runs(name, choices, flops, accuracy[:, None] + rng.normal(0, 0.2, (len(levels), 3)))


def _scaled(name: str, rng: np.random.Generator) -> TabularBenchmark:
    """2,160 models whose width and depth pay less and less, with a learning rate whose best value falls with width."""
    choices: list[list[Any]] = [
        [16, 24, 32, 48, 64], [1, 2, 4, 6], [1, 2, 4], [1e-3, 3e-3, 1e-2, 3e-2], list("abc"), list("abc")
    ]  # fmt: skip
    levels = _grid(choices)
    width, depth, ratio, rate = (np.array(choices[factor])[levels[:, factor]] for factor in range(4))
    flops = 1e3 * width**2 * (0.5 + depth * (ratio + rng.uniform(0.2, 3, 3)[levels[:, 4]]))
    capacity = np.log([width / 32, depth / 3, ratio / 2]).T @ rng.uniform([0.2, 0.05, 0], [0.6, 0.3, 0.15])
    mistuned = np.log10(rate * width / 32 / rng.uniform(3e-3, 1e-2))
    effects = 0.12 * _effects(levels[:, 4:], 1, rng) + 0.06 * _effects(levels, 2, rng)
    accuracy = 92 - 9 * np.exp(0.4 * mistuned**2 - capacity + effects)
    accuracy[mistuned > 0.85] = 10  # diverged
    return _with_runs(name, choices, flops, accuracy[:, None] + rng.normal(0, 0.3, (len(levels), 3)))


def _flat(name: str, rng: np.random.Generator) -> TabularBenchmark:
    """972 models whose differences are no larger than the noise between two runs of one model."""
    choices: list[list[Any]] = [[1, 2, 3, 4], [1, 2, 4], *[list("abc")] * 4]
    levels = _grid(choices)
    flops = 1e6 * np.exp(levels[:, :2] @ [0.5, 0.3] + 0.25 * _effects(levels, 1, rng))
    size = (np.log(flops) - np.log(flops).mean()) / np.log(flops).std()
    accuracy = 85 + 0.2 * size + 0.3 * _effects(levels, 1, rng) + 0.15 * _effects(levels, 2, rng)
    return _with_runs(name, choices, flops, accuracy[:, None] + rng.normal(0, 0.4, (len(levels), 3)))


SYNTHETIC: dict[str, Callable[[str, np.random.Generator], TabularBenchmark]] = {
    "cells": _cells,
    "scaled": _scaled,
    "flat": _flat,
}
