"""Boxes within an image, from uniform draws."""

import math

import numpy as np

TRIES = 10
BOX_DRAWS = 2 + 2 * TRIES  # a position, and each try at an area and an aspect ratio
Side = int | np.ndarray  # of all the images, or [b] of each


def random_boxes(
    draws: np.ndarray, height: Side, width: Side, area: tuple[float, float], max_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """From draws [b, BOX_DRAWS]: the first box that fits, as [b, 4] of left, top, right, bottom, and if one did."""

    def sides(tries: np.ndarray, height: Side, width: Side) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        side = np.sqrt((area[0] + tries[..., 0] * (area[1] - area[0])) * (height * width))
        stretch = np.exp((tries[..., 1] - 0.5) * math.log(max_ratio))
        widths, heights = np.maximum(np.rint(side * stretch), 1), np.maximum(np.rint(side / stretch), 1)
        return widths, heights, (widths <= width) & (heights <= height)

    widths, heights, found = sides(draws[:, 2:4], height, width)
    if len(again := np.flatnonzero(~found)):  # few need their other tries
        limits = (side[again, None] if isinstance(side, np.ndarray) else side for side in (height, width))
        later = sides(draws[again, 4:].reshape(-1, TRIES - 1, 2), *limits)
        first = np.arange(len(again)), later[2].argmax(axis=1)
        widths[again], heights[again], found[again] = (each[first] for each in later)
    left, top = np.floor(draws[:, 0] * (width - widths + 1)), np.floor(draws[:, 1] * (height - heights + 1))
    return np.stack([left, top, left + widths, top + heights], axis=1), found


def crop_boxes(draws: np.ndarray, height: Side, width: Side) -> np.ndarray:
    """ImageNet's random resized crop. Where no try fits, the centre at the nearest allowed aspect ratio."""
    boxes, found = random_boxes(draws, height, width, area=(0.08, 1), max_ratio=4 / 3)
    left, top = np.maximum(width - height * 4 / 3, 0) // 2, np.maximum(height - width * 4 / 3, 0) // 2
    return np.where(found[:, None], boxes, np.stack([left, top, width - left, height - top], axis=-1))
