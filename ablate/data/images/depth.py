"""Images of more than 8 bits: the range of a training split, and scaling by it."""

import numpy as np

from ablate.data.sources.source import Notify
from ablate.errors import InputError

PixelRange = tuple[float, float]  # black, white
DEPTH = np.dtype(
    [
        ("white", "f8"),  # of the type: 1 for floats, 65,535 for whole numbers, and 0 in an 8-bit image
        ("low", "f8"),
        ("high", "f8"),
        ("inner_low", "f8"),  # without the extremes; NaN if nothing else is there
        ("inner_high", "f8"),
        ("widened", "?"),  # it holds 8-bit levels alone, spread over the type's range
        ("whole", "?"),
    ]
)
EIGHT_BIT = np.zeros((), DEPTH)
OUTLYING = 0.005  # of an image's pixels, at each end
FEWEST_LEVELS = 32  # of the 256, that outliers may leave to all the other pixels


def _white(values: np.ndarray) -> int:
    return 1 if values.dtype.kind in "bf" else 65535


def depth_of(values: np.ndarray) -> np.ndarray:
    """One image's DEPTH."""
    white, colours = _white(values), (values[..., :3] if values.ndim == 3 else values).astype(np.float64).ravel()
    low, high = colours.min(), colours.max()
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinity")
    levels = colours * (255 / white)
    rounding = 2 * float(np.finfo(values.dtype if values.dtype.kind == "f" else np.float64).eps)
    widened = low >= 0 and high <= white and (np.abs(levels - np.rint(levels)) <= rounding * levels).all()
    # Dead, saturated and no-data pixels lie at an extreme, however many they are.
    inner = np.sort(colours[(low < colours) & (colours < high)])
    cut = int(OUTLYING * len(inner))
    ends = (inner[cut], inner[-1 - cut]) if len(inner) else (np.nan, np.nan)
    return np.array((white, low, high, *ends, widened, (colours == np.rint(colours)).all()), DEPTH)


def range_of(depths: np.ndarray, notify: Notify, transformed: bool) -> PixelRange | None:
    """From the DEPTH of each training image. None where the full range of each image's type loses nothing.

    Floats from 0 to 1 that are `transformed` by the user's code stand for files that an export will read at full range.
    """
    deep = depths[depths["white"] > 0]
    if deep["widened"].all():
        return None
    low, high = float(deep["low"].min()), float(deep["high"].max())
    if low >= 0 and high <= 255 and deep["whole"].all():
        return 0.0, 255.0
    floats = deep[deep["white"] == 1]
    if transformed and len(floats) == len(deep) and low >= 0 and high <= 1 and high - low >= FEWEST_LEVELS / 256:
        return None
    if len(floats) and floats["high"].max() <= 1 and high > 255:
        raise InputError(
            "some training images are floats up to 1 and others whole numbers over 255, so no one range suits both; "
            "convert them to one type, or add `pixel_range: full` under `data`"
        )
    black, white = low, high
    inner_low, inner_high = float(np.fmin.reduce(deep["inner_low"])), float(np.fmax.reduce(deep["inner_high"]))
    if 0 < (span := inner_high - inner_low) < (high - low) * FEWEST_LEVELS / 256:
        black, white = max(low, inner_low - span / 2), min(high, inner_high + span / 2)
        notify(f"Outlying pixels are clipped; to keep them, add `pixel_range: [{low:g}, {high:g}]` under `data`.")
    if black == white:
        raise InputError(f"every pixel of the training images of more than 8 bits is {black:g}")
    notify(f"Scaling images of more than 8 bits by the training split's range, {black:g} to {white:g}.")
    return black, white


def scaled(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """As uint8. Values outside a given range are clipped."""
    if pixel_range is None:
        if not 0 <= values.min() <= values.max() <= (white := _white(values)):
            raise ValueError(
                f"its values run from {values.min():g} to {values.max():g}, outside 0..{white}; set data.pixel_range"
            )
        if values.ndim == 3 and values.dtype == np.uint16:
            return (values >> 8).astype(np.uint8)  # as Pillow reads 16-bit colour
        return np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
    if np.isnan(values).any():
        raise ValueError("it holds NaN")
    black, top = pixel_range
    levels = (values.astype(np.float64) - black) * (255 / (top - black))
    if values.ndim == 3 and values.shape[2] == 4:  # opacity has a scale of its own
        opaque = next((each for each in (_white(values), 255) if values[..., 3].max() <= each <= 255), 65535)
        levels[..., 3] = values[..., 3] * (255 / opaque)
    return np.rint(levels.clip(0, 255)).astype(np.uint8)


def refuse_normalised(values: np.ndarray, what: str) -> None:
    """An export could not repeat the user's normalisation, so it would see other pixels than training did."""
    if values.dtype.kind == "f" and values.min() < 0 and any((part != np.rint(part)).any() for part in values):
        raise InputError(
            f"{what} runs from {values.min():g} to {values.max():g}; expected images that are not yet normalised, "
            "as ablate does that itself. If these are measurements, add `pixel_range: [black, white]` under `data`"
        )
