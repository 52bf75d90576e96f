"""`ablation.match`: the size at which an arm costs what the baseline does."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from ablate.errors import InvalidSettings
from ablate.plan.candidate import Candidate
from ablate.plan.planner import Planner
from ablate.study.model import MAX_WIDTH
from ablate.study.problems import Problems
from ablate.study.reading import value_at
from ablate.study.study import Study

MOST_INVALID = 512  # sizes in a row, such as widths that the heads do not divide
FRACTION_STEPS = 100  # a multiplier moves by hundredths of its own value


def _value(candidate: Candidate, key: str) -> Any:
    return value_at({"model": candidate.architecture.settings(candidate.model)}, key)


def _named_keys(study: Study) -> tuple[str, ...]:
    return (study.spec.ablation and study.spec.ablation.resize) or ()


def _key_to_resize(study: Study, candidate: Candidate) -> str | None:
    own = (key for key in _named_keys(study) if _value(candidate, key) is not None)
    key, usual = next(own, None), candidate.architecture.resizable(candidate.model)
    return usual if key in (None, "model.embed_dim") else key


def require_resizable(study: Study, candidates: Sequence[Candidate]) -> None:
    """Once the study names a key, a model without it stays as it is: a published one, say."""
    named, problems = _named_keys(study), Problems()
    for key in named:
        values = [value for candidate in candidates if (value := _value(candidate, key)) is not None]
        sizes = [size for value in values for size in (value if isinstance(value, list) else [value])]
        if not sizes:
            problems.append(("ablation.resize", f"no arm has a value for {key} to start from"))
        elif not all(type(size) in (int, float) and size > 0 for size in sizes):
            problems.append(("ablation.resize", f"{key} must be a positive number, or a list of them"))
    if not named and not all(_key_to_resize(study, candidate) for candidate in candidates[1:]):
        problems.append(("ablation.match", "say which argument sets a model's size, as in `resize: model.args.width`"))
    if problems:
        raise study.document.error(problems)


def _scaled(start: Any, size: int, unit: int) -> Any:
    """`start`, times `size / unit`."""
    if isinstance(start, list):
        return [_scaled(each, size, unit) for each in start]
    return max(round(start * size / unit), 1) if isinstance(start, int) else float(f"{start * size / unit:.6g}")


def closest_size(
    planner: Planner, changes: Mapping[str, Any], condition: Mapping[str, Any], excess: Callable[[Candidate], float]
) -> dict[str, Any]:
    """The change that brings an arm closest to the baseline, if any does. Cost is taken to rise with size."""
    study, own = planner.study, planner.candidate(changes)
    if not (key := _key_to_resize(study, own)):
        return {}
    if key in changes.keys() - condition.keys() and not (study.arms and study.names_a_model(changes)):
        raise study.document.error([("ablation.match", f"matching resizes {key}, so it cannot also be a factor")])
    start, growing = _value(own, key), excess(own) < 0
    first = start[0] if isinstance(start, list) else start
    unit = first if isinstance(first, int) else FRACTION_STEPS
    sizes = range(unit, max(MAX_WIDTH, 4 * unit) + 1) if growing else range(unit, 0, -1)
    gaps = {0: excess(own)}  # by the index of a valid size

    @cache
    def is_valid(index: int) -> bool:
        try:
            gaps[index] = excess(planner.candidate({**changes, key: _scaled(start, sizes[index], unit)}))
        except InvalidSettings:
            return False
        return True

    def has_passed(index: int) -> bool:
        valid = next(filter(is_valid, range(index, min(index + MOST_INVALID, len(sizes)))), None)
        return valid is None or (gaps[valid] >= 0) == growing

    # Doubling first, so that no model is built that is far larger than the answer.
    reach = 1
    while gaps[0] and not has_passed(reach):
        reach *= 2
    bisect_left(range(reach), True, lo=reach // 2 + 1, key=has_passed)
    best = min(sorted(gaps), key=lambda index: abs(gaps[index]))
    return {key: _scaled(start, sizes[best], unit)} if best else {}
