"""The `space` section: factors, the dimensions that a sampler sees, and the points between them."""

import json
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from ablate.errors import closest, suggest
from ablate.registry import declared_options
from ablate.study.model import FAMILY_KEYS, PER_STAGE, SHARED_KEYS, ModelSpec
from ablate.study.problems import Problems, message_of
from ablate.study.reading import OPEN_SECTIONS, flatten
from ablate.study.train import TrainSpec

Point = dict[str, Any]  # dimension name -> value, in a form that Optuna can store
RANGE_KEYS = ("low", "high", "step", "log")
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
        scale = " on a log scale" if self.log else f" in steps of {self.step:g}" if self.step else ""
        return f"{self.low:g} to {self.high:g}{scale}"


Dimension = Choice | Range


@dataclass(frozen=True)
class Condition:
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
    template: Any  # a Dimension, or a tuple of Dimensions and literal values
    when: tuple[Condition, ...] = ()  # it applies only where all of these hold

    @property
    def dimensions(self) -> list[Dimension]:
        parts = self.template if isinstance(self.template, tuple) else (self.template,)
        return [part for part in parts if isinstance(part, Dimension)]

    def value(self, point: Point) -> Any:
        if not isinstance(self.template, tuple):
            return self.template.decode(point[self.template.name])
        return [part.decode(point[part.name]) if isinstance(part, Dimension) else part for part in self.template]

    def locate(self, value: Any) -> Point | None:
        """Where `value` lies in this factor, or None if it is outside."""
        if not isinstance(self.template, tuple):
            pairs = [(self.template, encode(value))]
        else:
            values = value if isinstance(value, list | tuple) else [value] * len(self.template)
            if len(values) != len(self.template):
                return None
            pairs = list(zip(self.template, values, strict=True))
        if all(level in part if isinstance(part, Dimension) else level == part for part, level in pairs):
            return {part.name: level for part, level in pairs if isinstance(part, Dimension)}
        return None

    def __str__(self) -> str:
        if not isinstance(self.template, tuple):
            return str(self.template) + f", when {' and '.join(map(str, self.when))}" * bool(self.when)
        return "; ".join(f"stage {index}: {part}" for index, part in enumerate(self.template, 1))


@dataclass(frozen=True)
class Space:
    factors: tuple[Factor, ...] = ()

    @cached_property
    def dimensions(self) -> list[Dimension]:
        return [dimension for factor in self.factors for dimension in factor.dimensions]

    @cached_property
    def mixes_families(self) -> bool:
        return any(factor.key in SELECTORS for factor in self.factors)

    @cached_property
    def conditional(self) -> list[Factor]:
        """The factors that may not apply at a point, each after those that decide it. Raises CycleError."""
        deciding = {
            factor.key: [condition.key for condition in factor.when]
            + [*SELECTORS] * (self.mixes_families and is_of_one_family(factor.key))
            for factor in self.factors
        }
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


def is_of_one_family(key: str) -> bool:
    return key.startswith("model.") and key not in SELECTORS and key.removeprefix("model.") not in SHARED_KEYS


def variable_keys() -> list[str]:
    options = sorted(declared_options())
    keys = [f"model.{key}" for key in ModelSpec.model_fields if f"model.{key}" not in (*OPEN_SECTIONS, "model.ema")]
    return keys + [f"model.options.{name}" for name in options] + [f"train.{key}" for key in TrainSpec.model_fields]


@cache
def _adapter(section: str, name: str) -> TypeAdapter[Any]:
    field = (ModelSpec if section == "model" else TrainSpec).model_fields[name]
    kind: Any = Annotated[field.annotation, field]
    return TypeAdapter(kind)


def checked_value(key: str, value: Any) -> Any:
    """`value` as the key's own validation reads it. Raises ValueError for an unknown key or a bad value."""
    require_variable(key)
    section, name, *option = key.split(".")
    try:
        read = _adapter(section, name).validate_python({option[0]: value} if option else value)
    except ValidationError as error:
        raise ValueError(message_of(error.errors()[0])) from None
    read = read[option[0]] if option else read
    return list(read) if isinstance(read, tuple) else read


def require_variable(key: str) -> None:
    if key == "model.ema":
        raise ValueError("cannot vary; to compare a checkpoint's parts, vary model.weights, as in last.pth#state_dict")
    if key not in (known := variable_keys()) and not re.fullmatch(r"model\.args(\.\w+)+", key):
        if key.startswith(("data.", "search.", "resources.")):
            raise ValueError("only keys of `model` and `train` can vary")
        # Names are compared without their section, which would make any two look alike.
        section, _, name = key.rpartition(".")
        names = {other.rpartition(".")[2]: other for other in sorted(known, key=lambda k: k.startswith(section))}
        if close := closest(name, names):
            raise ValueError(f"unknown key; did you mean {names[close]}?")
        listed = [other for other in known if other.startswith(f"{section}.")] or known
        hint = f"; an argument of a timm or factory model is model.args.{name}" * (section != "train")
        raise ValueError(f"unknown key; expected one of: {', '.join(listed)}{hint}")


def parse_space(section: Mapping[str, Any], problems: Problems) -> Space:
    factors: dict[str, Factor] = {}
    for key, entry in flatten(section):
        try:
            if key in factors:
                raise ValueError("duplicate key")
            factors[key] = _factor(key, entry)
        except ValueError as error:
            problems.append((f"space.{key}", str(error)))
    space = Space(tuple(factors.values()))
    try:
        _ = space.conditional
    except CycleError as error:
        circle = error.args[1]
        problems.append((f"space.{circle[0]}.when", f"a factor depends on itself: {' needs '.join(circle[::-1])}"))
    return space


def _conditions(section: Any) -> Iterator[Condition]:
    if not isinstance(section, dict) or not section:
        raise ValueError("`when` takes keys and their values, such as {model.block: attention}")
    for key, wanted in flatten(section):
        wanted = wanted["choice"] if isinstance(wanted, dict) and wanted.keys() == {"choice"} else wanted
        try:
            values = [checked_value(key, value) for value in (wanted if isinstance(wanted, list) else [wanted])]
        except ValueError as error:
            raise ValueError(f"when {key}: {error}") from None
        if isinstance(wanted, list) and (key in ("model.depths", "model.widths") or key.startswith(OPEN_SECTIONS)):
            with suppress(ValueError):  # the list may be one value
                values.append(checked_value(key, wanted))
        yield Condition(key, tuple(values))


def _factor(key: str, entry: Any) -> Factor:
    require_variable(key)
    if isinstance(entry, dict) and "when" in entry:
        levels = {name: value for name, value in entry.items() if name != "when"}
        return replace(_factor(key, levels), when=tuple(_conditions(entry["when"])))
    if isinstance(entry, dict):
        return Factor(key, _dimension(key, key, entry))
    section, _, name = key.partition(".")
    if not isinstance(entry, list):
        raise ValueError(
            f"expected {{choice: [...]}} or {{low: ..., high: ...}}; a fixed value belongs under `{section}`"
        )
    if not any(isinstance(part, dict) for part in entry):
        raise ValueError(f"a plain list varies nothing; to try each value, write {{choice: {json.dumps(entry)}}}")
    if any(isinstance(part, dict) and "when" in part for part in entry):
        raise ValueError("`when` is for a whole key; write {choice: [[...], [...]], when: ...}")
    if name not in (*PER_STAGE, "depths", "widths") and not key.startswith("model.args."):
        raise ValueError("takes one value for the whole model, so give one choice or range and no list")
    return Factor(
        key,
        tuple(
            _dimension(key, f"{key}[{stage}]", part) if isinstance(part, dict) else _stage_value(key, part)
            for stage, part in enumerate(entry)
        ),
    )


def _stage_value(key: str, value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError(f"a stage takes one value, not the list {value}")
    read = checked_value(key, value)
    return read[0] if isinstance(read, list) else read


def _dimension(key: str, name: str, entry: dict[str, Any]) -> Dimension:
    for unknown in entry.keys() - {"choice", *RANGE_KEYS}:
        raise ValueError(f"unknown key {unknown!r}; {suggest(unknown, ['choice', *RANGE_KEYS, 'when'])}")
    if "choice" not in entry:
        return _range(key, name, entry)
    if len(entry) > 1:
        raise ValueError("give a choice or a range, not both")
    if not isinstance(entry["choice"], list) or not entry["choice"]:
        raise ValueError("`choice` takes a list of values in brackets, such as [4, 8]")
    read = checked_value if name == key else _stage_value
    options = [read(key, option) for option in entry["choice"]]
    return Choice(name, tuple({encode(option): option for option in options}.values()))


def _range(key: str, name: str, entry: dict[str, Any]) -> Range:
    if not {"low", "high"} <= entry.keys():
        raise ValueError("a range needs `low` and `high`")
    low, high = _stage_value(key, entry["low"]), _stage_value(key, entry["high"])
    if not all(type(end) in (int, float) for end in (low, high)):
        raise ValueError("a range needs numbers; use {choice: [...]}")
    step, log = entry.get("step"), entry.get("log", False)
    try:
        log = TypeAdapter(bool).validate_python(log)
    except ValidationError:
        raise ValueError(f"`log` is true or false, not {log!r}") from None
    if step is not None and (type(step) not in (int, float) or not 1e-12 < step < math.inf):
        raise ValueError(f"`step` must be a positive number, not {step!r}")
    if low > high:
        raise ValueError(f"low ({low:g}) is above high ({high:g})")
    if log and (low <= 0 or step is not None):
        raise ValueError("a log range needs `low` above 0, and takes no `step`")
    if isinstance(low, int) and isinstance(high, int) and not (key.startswith(OPEN_SECTIONS) and (step or 1) % 1):
        if step is not None and step % 1:
            raise ValueError(f"this key takes whole numbers, so `step` cannot be {step:g}")
        step = int(step or 1)
        return Range(name, low, high - (high - low) % step, step, log)
    if step is None:
        return Range(name, float(low), float(high), 1.0 if low == high else None, log and low < high)
    last = low + math.floor((high - low) / step + 1e-9) * step
    return Range(name, float(low), float(f"{last:.12g}"), float(step), log)
