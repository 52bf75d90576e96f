"""The kinds of value that a study file holds, as people type them."""

import math
import re
from collections.abc import Callable
from statistics import fmean
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    TypeAdapter,
)

from ablate.errors import suggest
from ablate.registry import Registry, normalise, spelt_as
from ablate.usercode.references import checked_reference

Size = tuple[int, int]  # height, width
Reference = Annotated[str, AfterValidator(checked_reference)]  # to a class or function of the user's
MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9, "t": 1e12}
SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600, "d": 86400}
SECONDS |= {"hr": 3600, "day": 86400}
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    if isinstance(value, str) and "," in value:
        raise ValueError(f"{value!r} has a comma: write decimals with a point (0.5), and lists in brackets ([2, 4])")
    return value


def parse_quantity(value: Any) -> Any:
    """`3M`, `4.5 GFLOPs` or `3,000,000` as a number."""
    if isinstance(value, str):
        text = value.strip().lower().replace("_", "")
        if re.fullmatch(r"\d{1,3}(,\d{3}){2,}", text):  # one comma alone could be a decimal mark
            text = text.replace(",", "")
        if not (match := re.fullmatch(rf"({NUMBER})\s*([kmgbt]?)\s*(flops?|macs?|params?)?", _number(text))):
            raise ValueError(f"expected a number such as 3000000, 3M or 4.5G, not {value!r}")
        value = float(match[1]) * MULTIPLIERS[match[2]]
    return round(value) if isinstance(value, float) and abs(value) < 1e30 else _number(value)


def _duration(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(NUMBER, value):
        return _number(value)
    part = rf"({NUMBER})\s*({'|'.join(sorted(SECONDS, key=len, reverse=True))})s?\s*"
    text = value.strip().lower()
    if len(text) > 40 or not re.fullmatch(f"(?:{part})+", text):
        raise ValueError(f"expected seconds, or a time such as 90s, 30m or 1h30m, not {value!r}")
    return sum(float(amount) * SECONDS[unit] for amount, unit in re.findall(part, text))


def parse_milliseconds(value: Any) -> Any:
    if not isinstance(value, str):
        return _number(value)
    units = {"": 1, "ms": 1, "s": 1e3, "us": 1e-3, "µs": 1e-3, "μs": 1e-3}
    match = re.fullmatch(rf"({NUMBER})\s*(\w*)", _number(value.strip().lower()))
    if not match or match[2] not in units:
        raise ValueError(f"expected a time such as 2.5ms or 800us, not {value!r}")
    return float(match[1]) * units[match[2]]


def whole(low: int, high: int) -> Any:
    return Annotated[int, Field(ge=low, le=high), BeforeValidator(_number)]


def real(**bounds: Any) -> Any:
    return Annotated[float, Field(allow_inf_nan=False, **bounds), BeforeValidator(_number)]


def checked_by(check: Callable[[Any], Any], schema: Any) -> GetPydanticSchema:
    """Validate with `check` alone, so that a union gives one message, and show editors the type `schema`."""
    validator = PlainValidator(check, json_schema_input_type=schema)
    return GetPydanticSchema(lambda _, handler: handler(Annotated[Any, validator]))


def of_type(kind: Any) -> GetPydanticSchema:
    return GetPydanticSchema(lambda _, handler: handler(kind))


def word(*words: str, otherwise: Any = None) -> Any:
    """One of `words` in any spelling, or else a value of the type `otherwise`: a number, or a `Reference`."""
    other = TypeAdapter(otherwise) if otherwise else None
    hint = " (or file.py:name)" if otherwise is Reference else " (or a number)"

    def check(value: Any) -> Any:
        if isinstance(value, str) and (name := spelt_as(value, words)):
            return name
        if other and not (isinstance(value, str) and value[:1].isalpha() and ":" not in value):
            return other.validate_python(value)
        raise ValueError(f"unknown value {value!r}; {suggest(value, words)}" + (hint if other else ""))

    listed = Annotated[str, Field(json_schema_extra={"enum": list(words)})]
    return Annotated[Any, checked_by(check, listed | otherwise if otherwise else listed)]


def registered(registry: Registry) -> Any:
    def check(value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError(f"expected the name of a {registry.kind}: {', '.join(registry)}")
        name = normalise(value)
        name = next((known for known in registry if known.replace("_", "") == name and name not in registry), name)
        registry[name]  # raises for an unknown name
        return name

    return Annotated[Any, checked_by(check, Annotated[str, Field(examples=list(registry))])]


def one_or_list(kind: Any, longest: int) -> Any:
    """One value, or a list of values, which becomes a tuple."""
    several = Annotated[tuple[kind, ...], Field(min_length=1, max_length=longest)]
    one, many = TypeAdapter(kind), TypeAdapter[Any](several)

    def check(value: Any) -> Any:
        if isinstance(value, dict):
            raise ValueError("expected a literal value; a choice or a range belongs under `space`")
        return (many if isinstance(value, list | tuple) else one).validate_python(value)

    return Annotated[Any, checked_by(check, kind | several)]


def is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value))


def argument(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(argument, value))
    if isinstance(value, dict):
        return {str(key): argument(item) for key, item in value.items()}
    if is_scalar(value):
        return value
    raise ValueError(f"an argument is a finite number, a word, a list or a mapping, not {value!r}")


def unless_off(value: Any) -> Any:
    return None if str(value).lower() in ("none", "false", "off", "0", "0.0") else value


def as_tuple(value: Any) -> Any:
    return value if isinstance(value, tuple) else (value,)


Quantity = Annotated[int, Field(gt=0), BeforeValidator(parse_quantity, json_schema_input_type=float | str)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(_duration, json_schema_input_type=float | str)]
Seed = Annotated[int, of_type(whole(0, 2**31 - 1))]
Share = Annotated[float, of_type(real(ge=0, lt=1))]
Milliseconds = Annotated[float, Field(gt=0), BeforeValidator(parse_milliseconds, json_schema_input_type=float | str)]
Arguments = dict[str, Annotated[Any, AfterValidator(argument)]]


Statistics = dict[str, list[float]]  # `mean` and `std` per channel, of pixels scaled to 0..1
IMAGENET: Statistics = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_NAMED = word("auto", "data", "imagenet")
_NAME = TypeAdapter(_NAMED)
_PARTS = {"mean": TypeAdapter(one_or_list(real(ge=0, le=1), 3)), "std": TypeAdapter(one_or_list(real(gt=0, le=1), 3))}


def checked_normalisation(value: Any) -> Any:
    if not isinstance(value, dict):
        return _NAME.validate_python(value)
    if value.keys() != _PARTS.keys():
        raise ValueError("expected `mean` and `std`, for pixels scaled to 0..1")
    read = {part: adapter.validate_python(value[part]) for part, adapter in _PARTS.items()}
    statistics = {part: list(values) if isinstance(values, tuple) else [values] for part, values in read.items()}
    if any(len(values) == 2 for values in statistics.values()):
        raise ValueError("expected one value, or one for each of three channels")
    return statistics


Normalise = Annotated[Any, checked_by(checked_normalisation, _NAMED | dict[str, float | list[float]])]


def for_channels(statistics: Statistics, channels: int) -> Statistics:
    """Grey images take the mean over the colours."""
    return {part: each if len(each) == channels else [fmean(each)] * channels for part, each in statistics.items()}
