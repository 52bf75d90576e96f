"""Costs and budgets as a user names them, on the page and on the command line."""

import re

from ablate.analysis.costs import Cost, costs, study_cost, study_latency
from ablate.errors import InputError, suggest
from ablate.store.folder import Snapshot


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


def as_typed(text: str) -> str:
    """A cost is shown rounded, so a budget also admits the model whose cost is spelt the same way."""
    return re.sub(r"\s|(flops?|macs?|params?|ms)$", "", text.strip().lower())
