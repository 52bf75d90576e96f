"""Reading what varies, in `space` and in named arms: which keys can, and over which values."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from graphlib import CycleError
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from ablate.errors import closest, suggest
from ablate.registry import declared_options, spelt_as
from ablate.study.data import DataSpec
from ablate.study.model import PER_STAGE, ModelSpec
from ablate.study.problems import Problems, message_of
from ablate.study.reading import OPEN_SECTIONS, flatten, value_at
from ablate.study.sections import MATCHES
from ablate.study.space import Choice, Dimension, Factor, Range, Space, WhenClause, encode
from ablate.study.train import TrainSpec
from ablate.study.values import Section

Arms = dict[str, dict[str, Any]]  # by name, the dotted keys that each changes
SECTIONS: dict[str, type[Section]] = {"data": DataSpec, "model": ModelSpec, "train": TrainSpec}
# They say where or how images are read, or hold settings of their own.
FIXED_DATA_KEYS = ("root", "cache_bytes", "train_on_val", "tests", "columns")
RANGE_KEYS = ("low", "high", "step", "log")


def variable_keys() -> list[str]:
    options = sorted(declared_options())
    keys = [f"model.{key}" for key in ModelSpec.model_fields if f"model.{key}" not in (*OPEN_SECTIONS, "model.ema")]
    recipe = [f"train.{key}" for key in TrainSpec.model_fields if f"train.{key}" not in OPEN_SECTIONS]
    return keys + [f"model.options.{name}" for name in options] + recipe


@cache
def _adapter(section: str, name: str) -> TypeAdapter[Any]:
    field = SECTIONS[section].model_fields[name]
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
        raise ValueError("cannot vary; to compare the parts of one file, vary model.weights, as in last.pth#state_dict")
    if key in (known := variable_keys()) or re.fullmatch(r"(model\.args|train\.optimizer_args)(\.\w+)+", key):
        return
    if key.startswith(("search.", "resources.")):
        raise ValueError("only keys of `model`, `train` and `data` can vary")
    if key.startswith("data."):
        if (name := key.split(".")[1]) in FIXED_DATA_KEYS:
            raise ValueError(f"data.{name} is the same for the whole study")
        if key.removeprefix("data.") not in DataSpec.model_fields:
            raise ValueError(f"unknown key; {suggest(name, DataSpec.model_fields)}")
        return
    # Names are compared without their section, which would make any two look alike.
    section, _, name = key.rpartition(".")
    names = {other.rpartition(".")[2]: other for other in sorted(known, key=lambda k: k.startswith(section))}
    if close := closest(name, names):
        raise ValueError(f"unknown key; did you mean {names[close]}?")
    listed = [other for other in known if other.startswith(f"{section}.")] or known
    hint = "" if section == "train" else f"; an argument of a timm or factory model is model.args.{name}"
    raise ValueError(f"unknown key; expected one of: {', '.join(listed)}{hint}")


def parse_arms(section: Any, problems: Problems) -> Arms:
    arms: Arms = {}
    for name, changes in section.items() if isinstance(section, dict) else ():
        arms[name] = {}
        for key, value in flatten(changes) if isinstance(changes, dict) else ():
            try:
                if key == "match":  # which changes no setting, and is read by `AblationSpec.match_of`
                    _check_match(value)
                else:
                    arms[name][key] = checked_value(key, value)
            except ValueError as error:
                problems.append((f"ablation.arms.{name}.{key}", str(error)))
    return arms


def _check_match(value: Any) -> None:
    if value is not None and not spelt_as(str(value), MATCHES):
        raise ValueError(f"unknown value {value!r}; {suggest(value, MATCHES)}")


def values_of(key: str, content: Mapping[str, Any], space: Space, arms: Arms) -> list[tuple[str, Any]]:
    """Each value that the file gives to a key of words or switches, as (place in the file, value)."""
    found, fixed = [], value_at(content, key)
    with suppress(ValueError):  # reported with the rest of the file
        found.append((key, checked_value(key, fixed) if key in variable_keys() else fixed))
    found += [(f"space.{key}", level) for d in space.dimensions if d.name == key for level in d.levels]
    found += [(f"ablation.arms.{name}.{key}", changes.get(key)) for name, changes in arms.items()]
    return [(place, value) for place, value in found if value]


def parse_space(section: Any, problems: Problems) -> Space:
    factors: dict[str, Factor] = {}
    for key, entry in flatten(section) if isinstance(section, dict) else ():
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


def _when_clauses(section: Any) -> Iterator[WhenClause]:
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
        yield WhenClause(key, tuple(values))


def _factor(key: str, entry: Any) -> Factor:
    require_variable(key)
    if isinstance(entry, dict) and "when" in entry:
        levels = {name: value for name, value in entry.items() if name != "when"}
        return replace(_factor(key, levels), when=tuple(_when_clauses(entry["when"])))
    if isinstance(entry, dict):
        return Factor(key, (_dimension(key, key, entry),))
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
    parts = (
        _dimension(key, f"{key}[{stage}]", part) if isinstance(part, dict) else _stage_value(key, part)
        for stage, part in enumerate(entry)
    )
    return Factor(key, tuple(parts), by_stage=True)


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
