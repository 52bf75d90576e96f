"""Which of a study's factors give its points their colour and symbol."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from ablate.analysis.results import Result
from ablate.analysis.trials import hashable
from ablate.formatting import setting, short_names
from ablate.registry import KINDS
from ablate.report.figures.style import BLUE, GREY, PALETTE, SYMBOLS
from ablate.store.records import TrialRecord
from ablate.study.model import FAMILY_KEYS, WINDOWED
from ablate.study.study import NAMING_THE_BACKBONE

MOST_NUMBERS = 6  # a number with more values than this is shown in three ranges
UNSET = "not set"
MODEL, KIND, FEW_NUMBERS, RANGES = range(4)  # the order in which factors get a colour or a symbol


@dataclass(frozen=True)
class Marker:
    colour: str = BLUE
    symbol: str = SYMBOLS[0]
    group: str = ""  # the entry of the legend that hides it


@dataclass(frozen=True)
class _Factor:
    name: str
    labels: list[str]  # for each model
    levels: list[str]  # in the legend's order
    rank: int


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _ranges(numbers: list[float]) -> dict[float, str]:
    """Each of the sorted numbers' third, by name."""
    thirds = [numbers[len(numbers) * n // 3 : len(numbers) * (n + 1) // 3] for n in range(3)]
    names, starts = [f"{third[0]:.3g} to {third[-1]:.3g}" for third in thirds], [third[0] for third in thirds]
    return {number: names[bisect_right(starts, number) - 1] for number in numbers}


def _factor(name: str, values: list[Any], unset: str = UNSET) -> _Factor:
    distinct = list(dict.fromkeys(values))  # in the trials' order, so that a live search keeps its colours
    numbers = sorted(filter(_is_number, distinct))
    names = _ranges(numbers) if len(numbers) > MOST_NUMBERS else {number: setting(number) for number in numbers}
    names |= {value: unset if value is None else setting(value) for value in distinct if not _is_number(value)}
    number_rank = FEW_NUMBERS if len(numbers) <= MOST_NUMBERS else RANGES
    is_kind = any(isinstance(value, str | bool) for value in distinct)
    rank = KIND if is_kind else number_rank
    return _Factor(name, [names[value] for value in values], list(dict.fromkeys(names.values())), rank)


def _assign(factor: _Factor, styles: list[str]) -> dict[str, str]:
    """A built-in part keeps its style from run to run, and other values take those left first."""
    built_in: Iterable[str] = (name for name, entry in KINDS.get(factor.name, {}).items() if entry.built_in)
    reserved = dict(zip(built_in, styles, strict=False))
    taken = {name: style for name, style in reserved.items() if name in factor.levels}
    spare = sorted(styles, key=lambda style: (style in taken.values(), style in reserved.values()))
    return taken | dict(zip((level for level in factor.levels if level not in taken), cycle(spare)))


def is_windowed(record: TrialRecord) -> bool:
    return not any(map(record.model.get, FAMILY_KEYS))


def model_name(record: TrialRecord) -> str:
    """timm's name, the user's factory, or else the preset and the blocks."""
    if name := next(filter(None, map(record.model.get, FAMILY_KEYS)), None):
        return name
    preset, blocks = record.model.get("preset"), record.traits.get("block", WINDOWED)
    return f"{preset} ({blocks})" if preset else blocks


def _factors(models: list[Result]) -> list[_Factor]:
    names = short_names(list(models[0].factors)) if models else {}
    windowed = [is_windowed(model.record) for model in models]
    factors, naming = [], {f"model.{key}" for key in FAMILY_KEYS}
    if not all(windowed):
        factors.append(replace(_factor("model", [model_name(model.record) for model in models]), rank=MODEL))
        naming |= set(NAMING_THE_BACKBONE)
    for key in (key for key in names if key not in naming):
        values = [hashable(model.factors.get(key)) for model in models]
        is_foreign = not any(own for own, value in zip(windowed, values, strict=True) if value is None)
        factors.append(_factor(names[key], values, "does not apply" if is_foreign and any(windowed) else UNSET))
    return factors


def markers(models: list[Result]) -> tuple[list[Marker], list[tuple[str, Marker]]]:
    """Each model's marker, and the legend. Colour goes to the first factor that varies, and symbol to the next."""
    factors = _factors(models)
    varied = sorted((factor for factor in factors if len(factor.levels) > 1), key=lambda factor: factor.rank)
    if not varied:
        return [Marker()] * len(models), []
    first, *others = varied
    # With more values than there are colours, it takes the symbols to tell them apart.
    fitting = [factor for factor in others if len(factor.levels) <= len(SYMBOLS)]
    second = fitting[0] if fitting and len(first.levels) <= len(PALETTE) else first
    colours, symbols = _assign(first, PALETTE), _assign(second, SYMBOLS)
    groups = {level: f"{first.name}: {level}" for level in colours}
    legend = [
        (group, Marker(colours[level], symbols[level] if second is first else SYMBOLS[0], group))
        for level, group in groups.items()
    ]
    if second is not first:
        legend += [(f"{second.name}: {level}", Marker(GREY, symbol)) for level, symbol in symbols.items()]
    pairs = zip(first.labels, second.labels, strict=True)
    return [Marker(colours[one], symbols[other], groups[one]) for one, other in pairs], legend
