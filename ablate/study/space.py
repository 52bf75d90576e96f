"""A search space: factors, the dimensions that a sampler sees, and the points between them."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

from ablate.study.model import FAMILY_KEYS, PER_STAGE, SHARED_KEYS

Point = dict[str, Any]  # dimension name -> value, in a form that Optuna can store
SELECTORS = tuple(f"model.{family}" for family in FAMILY_KEYS)


def encode(value: Any) -> Any:
    return json.dumps(value, sort_keys=True) if isinstance(value, list | tuple | dict) else value


@dataclass(frozen=True)
class Choice:
    name: str
    options: tuple[Any, ...]

    @cached_property
    def levels(self) -> Sequence[Any]:
        return [encode(option) for option in self.options]

    @property
    def count(self) -> float:
        return len(self.options)

    def level(self, index: int) -> Any:
        return self.levels[index]

    def decode(self, level: Any) -> Any:
        return self.options[self.levels.index(level)]

    def draw(self, rng: random.Random) -> Any:
        return rng.choice(self.levels)

    def __contains__(self, level: Any) -> bool:
        return level in self.levels

    def __str__(self) -> str:
        return ", ".join(map(str, self.levels))


@dataclass(frozen=True)
class Range:
    name: str
    low: Any
    high: Any
    step: Any  # None where any value is allowed
    log: bool

    @property
    def count(self) -> float:
        return round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    @property
    def levels(self) -> Sequence[Any]:
        """All the values, or some from end to end if there are many."""
        if self.count <= 64:
            return [self.level(index) for index in range(int(self.count))]
        if self.step:
            return [self.level(round(index * (self.count - 1) / 8)) for index in range(9)]
        return [self.low, (self.low + self.high) / 2, self.high]

    def level(self, index: int) -> Any:
        return self.decode(self.low + index * self.step)

    def decode(self, level: Any) -> Any:
        return level if isinstance(self.low, int) or not self.step else float(f"{level:.12g}")  # 0.1 + 0.2 is 0.3

    def draw(self, rng: random.Random) -> Any:
        if self.log:
            value = math.exp(rng.uniform(math.log(self.low), math.log(self.high)))
            return min(max(round(value) if self.step else value, self.low), self.high)
        return self.level(rng.randrange(int(self.count))) if self.step else rng.uniform(self.low, self.high)

    def __contains__(self, level: Any) -> bool:
        if not isinstance(level, int | float) or not self.low <= level <= self.high:
            return False
        return not self.step or math.isclose(self.level(round((level - self.low) / self.step)), level)

    def __str__(self) -> str:
        span = f"{self.low:g} to {self.high:g}"
        if self.log:
            return f"{span} on a log scale"
        return f"{span} in steps of {self.step:g}" if self.step else span


Dimension = Choice | Range


@dataclass(frozen=True)
class WhenClause:
    """One entry of a `when`: the key has one of these values, in some stage if it has one for each."""

    key: str
    values: tuple[Any, ...]

    def holds(self, value: Any) -> bool:
        by_stage = isinstance(value, list) and self.key.removeprefix("model.") in PER_STAGE
        return any(each in self.values for each in [value, *(value if by_stage else ())])

    def __str__(self) -> str:
        return f"{self.key} is {' or '.join(map(json.dumps, self.values))}"


@dataclass(frozen=True)
class Factor:
    """A key that varies: as a whole, or stage by stage, where a stage can also be fixed."""

    key: str
    parts: tuple[Any, ...]  # one Dimension; or by stage, each a Dimension or a fixed value
    by_stage: bool = False
    when: tuple[WhenClause, ...] = ()  # it applies only where all of these hold

    @property
    def dimensions(self) -> list[Dimension]:
        return [part for part in self.parts if isinstance(part, Dimension)]

    def value(self, point: Point) -> Any:
        values = [part.decode(point[part.name]) if isinstance(part, Dimension) else part for part in self.parts]
        return values if self.by_stage else values[0]

    def locate(self, value: Any) -> Point | None:
        """Where `value` lies in this factor, or None if it is outside."""
        levels = value if self.by_stage and isinstance(value, list | tuple) else [encode(value)] * len(self.parts)
        if len(levels) != len(self.parts):
            return None
        pairs = list(zip(self.parts, levels, strict=True))
        if all(level in part if isinstance(part, Dimension) else level == part for part, level in pairs):
            return {part.name: level for part, level in pairs if isinstance(part, Dimension)}
        return None

    def __str__(self) -> str:
        if self.by_stage:
            return "; ".join(f"stage {index}: {part}" for index, part in enumerate(self.parts, 1))
        return f"{self.parts[0]}, when {' and '.join(map(str, self.when))}" if self.when else str(self.parts[0])


@dataclass(frozen=True)
class Space:
    factors: tuple[Factor, ...] = ()

    @cached_property
    def dimensions(self) -> list[Dimension]:
        return [dimension for factor in self.factors for dimension in factor.dimensions]

    @cached_property
    def of_data(self) -> "Space":
        return Space(tuple(factor for factor in self.factors if factor.key.startswith("data.")))

    @cached_property
    def mixes_families(self) -> bool:
        return any(factor.key in SELECTORS for factor in self.factors)

    def depends_on_family(self, key: str) -> bool:
        """Whether the family of models varies, and only some families have this key."""
        is_shared = key in SELECTORS or key.removeprefix("model.") in SHARED_KEYS
        return self.mixes_families and key.startswith("model.") and not is_shared

    @cached_property
    def conditional(self) -> list[Factor]:
        """The factors that may not apply at a point, each after those that decide it. Raises CycleError."""
        deciding = {factor.key: [condition.key for condition in factor.when] for factor in self.factors}
        for key in filter(self.depends_on_family, deciding):
            deciding[key] += SELECTORS
        by_key = {factor.key: factor for factor in self.factors}
        return [by_key[key] for key in TopologicalSorter(deciding).static_order() if deciding.get(key)]

    @property
    def size(self) -> float:
        return math.prod(float(dimension.count) for dimension in self.dimensions)

    def values(self, point: Point) -> dict[str, Any]:
        return {factor.key: factor.value(point) for factor in self.factors}

    def draw(self, rng: random.Random) -> Point:
        return {dimension.name: dimension.draw(rng) for dimension in self.dimensions}

    def point(self, index: int) -> Point:
        """The point of a finite space at `index`, with the last dimension changing fastest."""
        point = {}
        for dimension in reversed(self.dimensions):
            index, position = divmod(index, int(dimension.count))
            point[dimension.name] = dimension.level(position)
        return point

    def points(self) -> Iterator[Point]:
        return map(self.point, range(int(self.size)))

    def neighbours(self, point: Point) -> Iterator[Point]:
        return (point | {d.name: level} for d in self.dimensions for level in d.levels if level != point[d.name])
