"""Replay samplers in a plain Optuna study, on tables of trained models, or time a suggestion.

python -m benchmarks.samplers regret nas-bench-macro_cifar10.json cells scaled flat --plot regret.html
python -m benchmarks.samplers time
"""

import argparse
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
import plotly.express as px
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, GPSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import TrialState, create_trial

import ablate
from benchmarks.search.tables import SYNTHETIC, TabularBenchmark, load_or_exit

DIRECTIONS = ["maximize", "minimize"]
REPORTED_TRIALS = (20, 25, 30, 50, 100)
FREE_REPEATS = 20  # in a row; then a model is drawn at random, or a sampler that has converged would never end

SAMPLERS: dict[str, Callable[[TabularBenchmark, int], BaseSampler]] = {
    "random": lambda table, seed: RandomSampler(seed=seed),
    "nsga2": lambda table, seed: NSGAIISampler(population_size=20, seed=seed),
    # With two objectives Optuna defaults to the univariate form, which does much worse on NAS-Bench-Macro.
    "tpe": lambda table, seed: TPESampler(seed=seed, multivariate=True),
    "gp": lambda table, seed: GPSampler(seed=seed),
    "cost_aware": lambda table, seed: ablate.CostAwareSampler(table.distributions, table.cost, seed=seed),
}


def replay(table: TabularBenchmark, sampler: BaseSampler, trials: int, seed: int) -> list[int]:
    """The distinct rows that `sampler` tries, in order. Repeats are free, and so are points that the table lacks."""
    rng = np.random.default_rng(seed)
    runs = rng.integers(table.curves.shape[1], size=len(table.models))
    study = optuna.create_study(directions=DIRECTIONS, sampler=sampler)
    results: dict[int, list[float]] = {}
    repeats = 0
    while len(results) < min(trials, len(table.models)):
        if repeats == FREE_REPEATS:
            untried = rng.choice(np.setdiff1d(np.arange(len(table.models)), list(results)))
            study.enqueue_trial(dict(zip(table.factors, table.models[untried], strict=True)))
        trial = study.ask(table.distributions)
        row = table.row(trial.params)
        repeats = repeats + 1 if row is None or row in results else 0
        if row is None:
            study.tell(trial, state=TrialState.PRUNED)
        else:
            study.tell(trial, results.setdefault(row, [table.curves[row, runs[row], -1], table.flops[row]]))
    return list(results)


def median_regret(table: TabularBenchmark, sampler: str, trials: int, seeds: Iterable[int]) -> np.ndarray:
    """The median over seeds of the regret after 1, 2, ... `trials` trials."""
    searches = [replay(table, SAMPLERS[sampler](table, seed), trials, seed) for seed in seeds]
    return np.median([[table.regret(tried[: done + 1]) for done in range(trials)] for tried in searches], axis=0)


def markdown(regrets: Mapping[tuple[str, str], np.ndarray], trials: int) -> str:
    """`regrets` maps (table, sampler) to what `median_regret` gave."""
    counts = sorted({count for count in REPORTED_TRIALS if count <= trials} | {trials})
    lines = [["table", "sampler", *(f"{count} trials" for count in counts)], ["---"] * 2 + ["---:"] * len(counts)]
    lines += [[*names, *(f"{regret[count - 1]:.3f}" for count in counts)] for names, regret in regrets.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(regrets: Mapping[tuple[str, str], np.ndarray], path: Path) -> None:
    """Write regret against trials as HTML. If `path` is a .png, Chromium also takes that picture of the page."""
    frame = pd.DataFrame(
        {"table": table, "sampler": sampler, "trials": done + 1, "regret": value}
        for (table, sampler), regret in regrets.items()
        for done, value in enumerate(regret)
    )
    height = 160 + 320 * ((frame["table"].nunique() + 1) // 2)
    figure = px.line(
        frame,
        x="trials",
        y="regret",
        color="sampler",
        facet_col="table",
        facet_col_wrap=min(2, frame["table"].nunique()),
        facet_col_spacing=0.06,
        log_y=True,
        labels={"regret": "median regret (accuracy points)"},
        color_discrete_sequence=px.colors.qualitative.Safe,
        template="plotly_white",
        height=height,
    )
    figure.update_yaxes(matches=None, showticklabels=True, dtick="D2", minorloglabels="complete")
    figure.update_traces(line={"width": 3, "color": "black"}, selector={"name": "cost_aware"})
    figure.for_each_annotation(lambda title: title.update(text=title.text.removeprefix("table=")))
    page_path = path.with_suffix(".html")
    figure.write_html(page_path, config={"displayModeBar": False})
    if path.suffix == ".png":
        from playwright.sync_api import sync_playwright

        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_viewport_size({"width": 1000, "height": height})
            page.goto(page_path.resolve().as_uri())
            page.locator(".js-plotly-plot").screenshot(path=path)
        page_path.unlink()


TIMED_SPACE: dict[str, BaseDistribution] = {
    "block": CategoricalDistribution(["attention", "spatial_mlp", "pooling"]),
    "shift": CategoricalDistribution(["mask", "pad", "none"]),
    "embed_dim": IntDistribution(16, 64, step=8),
    "depth_1": IntDistribution(1, 6),
    "depth_2": IntDistribution(1, 6),
    "heads": CategoricalDistribution([1, 2, 4]),
    "window_size": CategoricalDistribution([2, 4, 8]),
    "mlp_ratio": IntDistribution(1, 4),
    "lr": FloatDistribution(1e-3, 1e-2, log=True),
}


def counted_flops(params: Mapping[str, Any]) -> float:
    """The FLOPs of a point of `TIMED_SPACE`, counted as in a real search."""
    model = {name: value for name, value in params.items() if name not in ("depth_1", "depth_2", "lr")}
    model |= {"depths": [params["depth_1"], params["depth_2"]], "patch_size": 4}
    return ablate.measure(model, image_size=32, channels=1, classes=10).flops


def suggestion_seconds(finished: int, suggestions: int, cost: Callable[[dict[str, Any]], float]) -> list[float]:
    """The time of each suggestion that a new sampler makes on a study that has `finished` random trials."""
    rng = np.random.default_rng(0)

    def values(params: dict[str, Any]) -> list[float]:
        flops = cost(params)
        return [0.9 - 5 / flops**0.3 - 0.02 * np.log(params["lr"] / 4e-3) ** 2 + rng.normal(0, 0.003), flops]

    study = optuna.create_study(directions=DIRECTIONS, sampler=ablate.CostAwareSampler(TIMED_SPACE, cost, seed=0))
    draws = optuna.create_study(sampler=RandomSampler(seed=0))
    for _ in range(finished):
        params = draws.ask(TIMED_SPACE).params
        study.add_trial(create_trial(params=params, distributions=TIMED_SPACE, values=values(params)))
    seconds = []
    for _ in range(suggestions):
        start = time.perf_counter()
        trial = study.ask(TIMED_SPACE)
        seconds.append(time.perf_counter() - start)
        study.tell(trial, values(trial.params))
    return seconds


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    regret = modes.add_parser("regret", help="print the median regret against trials")
    regret.add_argument("tables", nargs="+", help=f"a .json or .csv table, or KIND[:SEED] of {', '.join(SYNTHETIC)}")
    regret.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=[name for name in SAMPLERS if name != "gp"])
    regret.add_argument("--trials", type=int, default=100)
    regret.add_argument("--seeds", type=int, default=20, help="how many")
    regret.add_argument("--first-seed", type=int, default=0)
    regret.add_argument("--plot", type=Path, help="an .html or .png file to write")
    modes.add_parser("time", help="time a suggestion at 100 and 1,000 finished trials, FLOP counting included")
    options = parser.parse_args(arguments)
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    if options.mode == "time":
        print("| finished trials | first suggestion | median of the next 30 | slowest of them |\n|---:|---:|---:|---:|")
        for finished in (100, 1000):
            first, *rest = suggestion_seconds(finished, 31, counted_flops)
            print(f"| {finished:,} | {first:.3f} s | {np.median(rest):.3f} s | {max(rest):.3f} s |")
        return
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    regrets = {
        (table.name, sampler): median_regret(table, sampler, options.trials, seeds)
        for table in [load_or_exit(source) for source in options.tables]
        for sampler in options.samplers
    }
    print(markdown(regrets, options.trials))
    if options.plot:
        plot(regrets, options.plot)


if __name__ == "__main__":
    main()
