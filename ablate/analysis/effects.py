"""A grid's main effects and two-way interactions, as contrasts of its arms' means."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

from ablate.analysis.arms import arm_samples
from ablate.analysis.references import baseline_first, design, varied_factors
from ablate.analysis.stats.advice import verdicts_with_advice
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.intervals import COST_ONLY, Comparison
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.trials import hashable
from ablate.formatting import setting, short_names
from ablate.store.folder import Snapshot
from ablate.store.records import Arm

INTERACTION_VERDICTS = {"better": "positive", "worse": "negative", "equivalent": "negligible"}

Cells = dict[tuple[Any, ...], Arm]  # by the values of the factors
Change = tuple[int, Any, Any]  # a factor's position, and its value before and after


@dataclass(frozen=True)
class Effect:
    name: str
    is_interaction: bool
    comparison: Comparison


def _filled(cells: Cells, factors: int) -> Cells:
    """An arm to which a factor does not apply stands for all of that factor's values."""
    for position in range(factors):
        levels = [level for level in dict.fromkeys(values[position] for values in cells) if level is not None]
        filled: Cells = {}
        for values, arm in cells.items():
            others = [(*values[:position], level, *values[position + 1 :]) for level in levels]
            is_idle = values[position] is None and not any(other in cells for other in others)
            filled |= dict.fromkeys(others if is_idle else [values], arm)
        cells = filled
    return cells


def _changes(cells: Cells, factors: int) -> Iterator[Change]:
    """From each factor's baseline value to each of its other values."""
    for position in range(factors):
        uses = Counter(values[position] for values in cells)
        # A baseline that lies outside the grid has a value of its own, which no other arm is crossed with.
        before, *others = sorted(uses, key=lambda value: uses[value] == 1)
        yield from ((position, before, after) for after in others)


def _weights(cells: Cells, changes: tuple[Change, ...]) -> dict[str, float] | None:
    """The weight of each function in the effect of `changes`, averaged over the settings of the other factors.

    Arms that compute the same function share a weight, so a gap between them cancels. None if the grid has no
    setting in which every needed arm exists and every changed factor applies.
    """
    totals: Counter[str] = Counter()
    settings = 0
    for start in cells:
        if any(start[position] != before for position, before, _ in changes):
            continue
        corners = []
        for applied in product((False, True), repeat=len(changes)):
            moved = {position: after for (position, _, after), on in zip(changes, applied, strict=True) if on}
            values = tuple(moved.get(position, value) for position, value in enumerate(start))
            corners.append((values, (-1) ** applied.count(False)))
        if len({cells[values].name for values, _ in corners if values in cells}) == len(corners):
            settings += 1
            for values, sign in corners:
                totals[cells[values].function_key] += sign
    return {function: total / settings for function, total in totals.items() if total} if settings else None


def _untested_effects(snapshot: Snapshot) -> tuple[list[Effect], dict[int, Contrast]]:
    """Each as if it were of cost only, and by position the contrasts of those that are not."""
    manifest = snapshot.manifest
    settings, factors = design(manifest), varied_factors(manifest)
    if settings.get("design") != "grid" or len(factors) < 2:
        return [], {}
    arms, by_name, names = baseline_first(manifest), arm_samples(snapshot), list(short_names(factors).values())
    cells = _filled({tuple(hashable(arm.factors.get(key)) for key in factors): arm for arm in arms}, len(factors))
    samples = {arm.function_key: by_name[arm.name] for arm in reversed(arms)}  # the first twin speaks
    changes = list(_changes(cells, len(factors)))
    pairs = [(one, other) for one, other in combinations(changes, 2) if one[0] != other[0]]

    effects: list[Effect] = []
    contrasts = {}
    seen: dict[frozenset[tuple[str, float]], str] = {}
    for term in [*((change,) for change in changes), *pairs]:
        if (weights := _weights(cells, term)) is None:
            continue
        name = " × ".join(f"{names[at]}: {setting(before)} → {setting(after)}" for at, before, after in term)
        first = seen.setdefault(frozenset(weights.items()), name)
        if weights and first == name:
            contrasts[len(effects)] = Contrast([(weight, samples[function]) for function, weight in weights.items()])
        note = f"the same comparison as {first}" if weights else "both sides compute the same function"
        effects.append(Effect(name, len(term) > 1, Comparison(verdict=COST_ONLY, note=note)))
    return effects, contrasts


def effect_contrasts(snapshot: Snapshot) -> dict[int, Contrast]:
    return _untested_effects(snapshot)[1]


def grid_effects(snapshot: Snapshot) -> list[Effect]:
    """Main effects, then interactions. Empty unless the study is a grid of two factors or more."""
    effects, contrasts = _untested_effects(snapshot)
    comparisons = verdicts_with_advice(list(contrasts.values()), rules_of(snapshot.manifest))
    for index, comparison in zip(contrasts, comparisons, strict=True):
        words = INTERACTION_VERDICTS if effects[index].is_interaction else {}
        worded = replace(comparison, verdict=words.get(comparison.verdict, comparison.verdict))
        effects[index] = replace(effects[index], comparison=worded)
    return effects
