"""Our search and its peers by name, each as a function of a table, a seed and a limit."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cache
from itertools import tee
from typing import Any

import numpy as np

from ablate.study.sections import MAX_TRIALS
from benchmarks.replay import Trained, finished, replay, tasks
from benchmarks.search import peers
from benchmarks.search.tables import TabularBenchmark


@cache
def _botorch_rows(table: TabularBenchmark, seed: int) -> Iterator[int]:
    """It knows nothing of the limit, so copies of one slow search serve for all."""
    return tee(peers.qlognehvi(table, seed), 1)[0]


def _botorch(table: TabularBenchmark, seed: int, trials: int | None, budget: float | None, **_: Any) -> Trained:
    return peers.whole_trials(table, copy(_botorch_rows(table, seed)), trials, budget)


def _ours(**settings: Any) -> Callable[..., Trained]:
    return lambda table, seed, **limits: replay(table, seed, **limits | settings)


def _by_trials(table: TabularBenchmark, seed: int, budget: float, **_: Any) -> Trained:
    """The search as it goes without a budget, cut off when that much is spent."""
    rows = (row for row, _ in tasks(table, seed, trials=min(len(table.models), MAX_TRIALS)))
    return peers.whole_trials(table, rows, None, budget)


METHODS: dict[str, Callable[..., Trained]] = {
    "ours": _ours(),
    "whole": _ours(early_stopping=False),
    "by_trials": _by_trials,
    "by_trials_twice": lambda table, seed, budget, **_: _by_trials(table, seed, 2 * budget),
    "by_flops": _ours(latency=None),
    "qlognehvi": _botorch,
    "mo_asha": lambda table, seed, budget, **_: peers.mo_asha(table, seed, budget),
    "one_epoch": lambda table, seed, budget, **_: peers.one_epoch_then_the_best(table, seed, budget),
    "tpe": _ours(sampler="tpe"),
    "random": _ours(sampler="random"),
}
NEED_A_BUDGET = ("whole", "by_trials", "by_trials_twice", "mo_asha", "one_epoch")
ONE_AT_A_TIME = ("by_trials", "by_trials_twice", "qlognehvi", "mo_asha", "one_epoch")


def regrets(table: TabularBenchmark, method: str, seeds: Sequence[int], **limits: Any) -> np.ndarray:
    """Only models that were trained to the end count."""
    limits = {"trials": None, "budget": None, "latency": None} | limits
    searches = (METHODS[method](table, seed, **limits) for seed in seeds)
    return np.array([table.regret(finished(table, trained), limits["latency"] or "flops") for trained in searches])
