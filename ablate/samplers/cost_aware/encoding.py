"""Parameter dicts as points, and points as features.

A point has one float per parameter: the number itself, or the index of a choice. NaN stands for a value that a trial
lacks or that has no place on this parameter's scale.
"""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ablate.errors import InputError

Vector = tuple[float, ...]

_RANGE = 2.0  # how far apart the ends of an ordered parameter lie, where two unordered choices lie 1 apart
_BINS = 12
_UNORDERED_SHARE = 0.3  # numbers given as choices may be mere labels, so each also gets a direction of its own


def vectors(points: np.ndarray) -> list[Vector]:
    return list(map(tuple, points.tolist()))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


class _Categorical:
    """A categorical parameter. Choices that are all numbers keep their order."""

    def __init__(self, distribution: CategoricalDistribution) -> None:
        self.distribution = distribution
        choices: tuple[Any, ...] = distribution.choices
        # Optuna cannot tell equal choices apart, and reports each as the first of them.
        indices = sorted({int(distribution.to_internal_repr(choice)) for choice in choices})
        self.size: float = len(indices)
        codes = np.eye(len(choices)) / math.sqrt(2)
        self.is_ordered = len(indices) > 2 and all(map(_is_number, choices))
        if self.is_ordered:
            indices.sort(key=choices.__getitem__)
            order = np.zeros(len(choices))
            order[indices] = np.linspace(0, _RANGE, len(indices))
            codes = np.column_stack([order, _UNORDERED_SHARE * codes])
        self.levels = np.array(indices, dtype=float)
        self._codes = np.r_[codes - codes[indices].mean(axis=0), np.zeros_like(codes[:1])]  # the last is for NaN

    def encode(self, value: Any) -> float:
        try:
            return float(self.distribution.to_internal_repr(value))
        except ValueError:
            return math.nan

    def decode(self, value: float) -> Any:
        return self.distribution.choices[int(value)]

    def contains(self, value: float) -> bool:
        return not math.isnan(value)

    def quantile(self, share: np.ndarray) -> np.ndarray:
        return self.levels[np.minimum(share * self.size, self.size - 1).astype(int)]

    def move(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        others = self.levels[rng.integers(len(self.levels) - 1, size=len(values))]
        return np.where(others == values, self.levels[-1], others)

    def one_hot(self, values: np.ndarray) -> np.ndarray:
        return values[:, None] == self.levels

    def features(self, values: np.ndarray) -> np.ndarray:
        return self._codes[np.where(np.isnan(values), -1, values).astype(int)]


class _Numeric:
    """An integer or float parameter, linear or logarithmic, with or without a step."""

    is_ordered = True

    def __init__(self, distribution: IntDistribution | FloatDistribution) -> None:
        self.distribution = distribution
        low, high, self._step = distribution.low, distribution.high, distribution.step
        steps = round((high - low) / self._step) if self._step else math.inf
        self.size: float = 1 if distribution.single() else steps + 1
        # Half a step beyond each end gives the end values their full share of the draws.
        margin = (self._step or 0) / 2
        self._start = self._scale(low - margin)
        self._length = self._scale(high + margin) - self._start or 1.0
        self._decimals = max(-int(Decimal(str(number)).as_tuple().exponent) for number in (low, self._step or 0))

    def _scale(self, values: Any) -> Any:
        return np.log(values) if self.distribution.log else values

    def _share(self, values: np.ndarray) -> np.ndarray:
        return (self._scale(values) - self._start) / self._length

    def _snap(self, values: np.ndarray) -> np.ndarray:
        low = self.distribution.low
        if self._step:
            values = np.round(low + np.round((values - low) / self._step) * self._step, self._decimals)
        return np.clip(values, low, self.distribution.high)

    def encode(self, value: Any) -> float:
        if not _is_number(value) or (self.distribution.log and value <= 0):
            return math.nan
        if self._step and isinstance(value, float):
            # Other samplers give 0.1 + 0.2 for the step that is 0.3 here.
            on_step = float(self._snap(np.array(value)))
            return on_step if abs(on_step - value) < 1e-8 * self._step else float(value)
        return float(value)

    def decode(self, value: float) -> float:
        return int(value) if isinstance(self.distribution, IntDistribution) and value.is_integer() else value

    def contains(self, value: float) -> bool:
        return not math.isnan(value) and self.distribution._contains(value)

    @property
    def levels(self) -> np.ndarray:
        return self._snap(self.distribution.low + np.arange(self.size, dtype=float) * (self._step or 0))

    def quantile(self, share: np.ndarray) -> np.ndarray:
        scaled = self._start + np.clip(share, 0, 1) * self._length
        return self._snap(np.exp(scaled) if self.distribution.log else scaled)

    def move(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        jumps = rng.normal(size=len(values)) * rng.choice([0.03, 0.1, 0.4], len(values))
        moved = self.quantile(self._share(values) + jumps)
        return np.where(moved == values, self._snap(values + np.sign(jumps) * (self._step or 0)), moved)

    def one_hot(self, values: np.ndarray) -> np.ndarray:
        bins = min(self.size, _BINS)
        return np.minimum(self._share(values) * bins // 1, bins - 1)[:, None] == np.arange(bins)

    def features(self, values: np.ndarray) -> np.ndarray:
        return _RANGE * np.where(np.isnan(values), 0, self._share(values) - 0.5)[:, None]


class Encoding:
    """The points of a search space."""

    def __init__(self, distributions: Mapping[str, BaseDistribution]) -> None:
        self._axes: dict[str, _Categorical | _Numeric] = {}
        for name, distribution in distributions.items():
            if isinstance(distribution, CategoricalDistribution):
                self._axes[name] = _Categorical(distribution)
            elif isinstance(distribution, IntDistribution | FloatDistribution):
                self._axes[name] = _Numeric(distribution)
            else:
                raise InputError(f"{name}: expected an Optuna distribution, got {distribution!r}")
        self.size = math.prod(float(axis.size) for axis in self._axes.values())
        self._varied = {column: axis for column, axis in enumerate(self._axes.values()) if axis.size > 1}
        self.free = self.point({})  # no parameter is fixed
        widths = [axis.features(np.array([np.nan])).shape[1] for axis in self._varied.values()]
        self.groups = np.repeat(np.arange(len(widths)), widths)  # the parameter of each feature
        self.most_choices = max((axis.size for axis in self._varied.values() if not axis.is_ordered), default=0)

    def point(self, params: Mapping[str, Any]) -> Vector:
        """A parameter that has one value may be left out."""
        return tuple(
            axis.encode(params[name]) if name in params else float(axis.levels[0]) if axis.size == 1 else math.nan
            for name, axis in self._axes.items()
        )

    def array(self, points: Sequence[Vector]) -> np.ndarray:
        return np.reshape(points, (len(points), len(self._axes)))

    def params(self, point: Vector) -> dict[str, Any]:
        return {name: axis.decode(value) for (name, axis), value in zip(self._axes.items(), point, strict=True)}

    def contains(self, point: Vector) -> bool:
        return all(axis.contains(value) for axis, value in zip(self._axes.values(), point, strict=True))

    def grid(self) -> np.ndarray:
        """Every point of a finite space."""
        points = np.zeros((1, 0))
        for axis in self._axes.values():
            points = np.column_stack([points.repeat(len(axis.levels), axis=0), np.tile(axis.levels, len(points))])
        return points

    def random(self, count: int, rng: np.random.Generator, power: Any = 1) -> np.ndarray:
        """Uniform draws. A `power` above 1 leans every parameter towards its low end, and one below 1 the other way."""
        points = rng.random((count, len(self._axes))) ** power
        for column, axis in enumerate(self._axes.values()):
            points[:, column] = axis.quantile(points[:, column])
        return points

    def neighbours(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Copies of `points` with one parameter changed or, in a third of them, two."""
        moved = points[rng.integers(len(points), size=count)]
        if self._varied:
            first, second = rng.choice(list(self._varied), (2, count))
            second[count // 3 :] = -1
            for column, axis in self._varied.items():
                rows = (first == column) | (second == column)
                moved[rows, column] = axis.move(moved[rows, column], rng)
        return moved

    def features(self, points: np.ndarray) -> np.ndarray:
        """Some columns for each varied parameter: two unordered choices lie 1 apart, and NaN in the middle."""
        blocks = [axis.features(points[:, column]) for column, axis in self._varied.items()]
        return np.concatenate([np.zeros((len(points), 0)), *blocks], axis=1)

    def one_hot(self, points: np.ndarray) -> np.ndarray:
        """A column for each level of each varied parameter. A long range is cut into bins."""
        blocks = [axis.one_hot(points[:, column]) for column, axis in self._varied.items()]
        return np.concatenate([np.zeros((len(points), 0)), *blocks], axis=1)

    def logarithms(self, points: np.ndarray) -> np.ndarray:
        """Of the positive ranges. A log count is often linear in them."""
        ranges = {column: axis for column, axis in self._varied.items() if isinstance(axis, _Numeric)}
        return np.log(points[:, [column for column, axis in ranges.items() if axis.distribution.low > 0]])
