"""What a model is priced by: FLOPs, parameters, or a measurement of latency, and how a user names one."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from ablate.errors import InputError, suggest
from ablate.formatting import FLOPS_MEANING, RUNTIME_NAMES, counted, quantity
from ablate.store.folder import Snapshot
from ablate.store.records import Latency

PARAMS_MEANING = "Parameters are the model's learned numbers."


class HasCosts(Protocol):
    """A record, an arm or a candidate."""

    @property
    def key(self) -> str: ...
    @property
    def flops(self) -> int: ...
    @property
    def params(self) -> int: ...


@dataclass(frozen=True)
class Cost:
    key: str  # in an address or an option
    name: str
    noun: str  # in a sentence
    title: str  # of an axis
    meaning: str
    of: Callable[[HasCosts], float | None]  # None for a model that was not timed
    runtime: str | None = None  # of a latency

    @property
    def is_latency(self) -> bool:
        return self.runtime is not None

    @property
    def heading(self) -> str:
        return f"Latency ({RUNTIME_NAMES[self.runtime]})" if self.runtime else self.name

    def in_words(self, value: float, exact: bool = False) -> str:
        """For a place that does not say what the cost is."""
        if not self.runtime:
            return f"{value:,.0f}" if exact else self.text(value)
        return f"{f'{value:.6g} ms' if exact else self.text(value)} in {RUNTIME_NAMES[self.runtime]}"

    def text(self, value: float | None) -> str:
        if value is None:
            return "not timed"
        return f"{float(f'{value:.3g}'):g} ms" if self.is_latency else quantity(value)


FLOPS = Cost("flops", "FLOPs", "FLOPs", "FLOPs (multiply-accumulates per image)", FLOPS_MEANING, attrgetter("flops"))
PARAMS = Cost("params", "Parameters", "parameter count", "Parameters", PARAMS_MEANING, attrgetter("params"))


def _latency_cost(latency: Latency) -> Cost:
    conditions = f"batch {latency.batch_size} on {latency.device}, {counted(latency.threads, 'thread')}"
    runtime = RUNTIME_NAMES[latency.runtime]
    key = f"latency {conditions}" if latency.runtime == "torch" else f"latency {conditions} {latency.runtime}"
    return Cost(
        re.sub(r"\W+", "-", key.lower()),
        f"Latency, {conditions}, in {runtime}",
        "latency",
        f"Median latency in ms, batch {latency.batch_size}, {runtime}",
        f"Latency is the median time for one {conditions}, in {runtime}. Models that were not timed are left out.",
        lambda model: timing.median_ms if (timing := latency.timings.get(model.key)) else None,
        latency.runtime,
    )


def costs(snapshot: Snapshot) -> list[Cost]:
    """FLOPs, parameters, and each latency measurement on its own, the newest first."""
    return [FLOPS, PARAMS, *map(_latency_cost, reversed(snapshot.latencies))]


def study_latency(snapshot: Snapshot) -> Cost | None:
    """As a search with `cost: latency` or `max_latency` measures it."""
    conditions = snapshot.manifest.timed_on, snapshot.manifest.latency_runtime
    found = (latency for latency in snapshot.latencies if latency.conditions == conditions)
    return next(map(_latency_cost, found), None)


def study_cost(snapshot: Snapshot) -> Cost:
    """What a search weighs the score against, and what a run's own front is drawn over."""
    name = (snapshot.manifest.study.get("search") or {}).get("cost")
    if name == "latency":
        return study_latency(snapshot) or FLOPS
    return PARAMS if name == "params" else FLOPS


def cost_named(snapshot: Snapshot, key: str | None = None) -> Cost:
    """`latency` is the search's own, or else the newest. With no key, the cost that the study itself weighs."""
    if not key:
        return study_cost(snapshot)
    known = {cost.key: cost for cost in costs(snapshot)}
    timed = [cost for cost in known.values() if cost.is_latency]
    if timed:
        known = {"latency": study_latency(snapshot) or timed[0]} | known
    if key.lower() in known:
        return known[key.lower()]
    if key.lower().startswith("latency") and not timed:
        raise InputError(f"{snapshot.manifest.name} has no measurement of latency; run `ablate latency` first")
    raise InputError(f"{snapshot.manifest.name} has no cost {key!r}; {suggest(key, known)}")
