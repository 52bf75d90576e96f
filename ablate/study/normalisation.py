"""The value of `model.normalise`."""

from statistics import fmean
from typing import Annotated, Any

from pydantic import TypeAdapter

from ablate.study.values import checked_by, one_or_list, real, word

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
