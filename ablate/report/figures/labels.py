"""Placing names beside points, clear of each other. Lengths are in any one unit, from the plot's lower left corner."""

from dataclasses import dataclass

import numpy as np

# None is upright, as a line to such a label would hide in the point's error bar.
ANGLES = np.radians([135, 180, 0, 45, 315, 225, 105, 157, 22, 202, 337, 75, 255, 285])  # the best first
RINGS = np.array([0, 0.8, 1.6, 2.5, 3.5, 4.5, 6])  # how far a label may move out, in lines of text
ILLEGIBLE = 8  # marks under a label
STEPS = np.linspace(0.15, 1, 10)  # where along its line a label looks for others in the way


@dataclass(frozen=True)
class LabelOffset:
    dx: float  # from the point to the label's centre
    dy: float
    is_far: bool  # so that it needs a line to its point
    is_by_another: bool  # nearer to another named point than to its own


def _covered(centres: np.ndarray, halves: np.ndarray, points: np.ndarray) -> np.ndarray:
    """[boxes, points]: whether each box has each point inside it."""
    across, up = (abs(centres[:, axis, None] - points[:, axis]) < halves[..., axis, None] for axis in (0, 1))
    return across & up


def place_labels(
    anchors: np.ndarray, sizes: np.ndarray, clutter: np.ndarray, plot: tuple[float, float], radius: float
) -> list[LabelOffset | None]:
    """Greedily, in the order given. None for a label that finds no room.

    Args:
        anchors: [N, 2], the points to name. No label covers one.
        sizes: [N, 2], the width and height of each label.
        clutter: [M, 2], other points, and points along lines, which a label covers only if it must.
        plot: The width and height that labels stay within.
        radius: Of a point's marker.
    """
    directions = np.tile(np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1), (len(RINGS), 1))
    rings = RINGS.repeat(len(ANGLES))
    centres_taken, halves_taken, lines = np.zeros((0, 2)), np.zeros((0, 2)), np.zeros((0, 2))
    places: list[LabelOffset | None] = []
    for anchor, half in zip(anchors, sizes / 2, strict=True):
        reach = directions * (1.3 * radius + 2 * half[1] * rings)[:, None]
        centres = anchor + reach + (directions * 3).clip(-1, 1) * half
        blocked = ((centres < half) | (centres > plot - half)).any(1)
        blocked |= (abs(centres[:, None] - centres_taken) < half + halves_taken).all(-1).any(1)
        blocked |= _covered(centres, half + 0.8 * radius, anchors).any(1)
        nearby = (abs(clutter - anchor) < abs(centres - anchor).max(0) + half + radius).all(1)
        beneath = _covered(centres, half + 0.4 * radius, clutter[nearby]).sum(1)
        blocked |= beneath >= ILLEGIBLE
        if blocked.all():
            places.append(None)
            continue
        paths = anchor + reach[:, None] * STEPS[:, None]
        crossed = _covered(centres_taken, halves_taken, paths.reshape(-1, 2)).any(0).reshape(len(rings), -1).any(1)
        # Without a line, a label must be nearer to its own point than to any other.
        is_far = (rings > 0) | (_covered(centres, half + 1.8 * radius, anchors).sum(1) > 1)
        penalty = rings + 0.03 * np.tile(np.arange(len(ANGLES)), len(RINGS)) + 2 * (is_far & (rings == 0))
        penalty += 6 * crossed + 6 * _covered(centres, half, lines).any(1)
        gaps = np.linalg.norm((abs(centres[:, None] - anchors) - half).clip(0), axis=-1)  # [places, N]
        by_another = gaps.min(1) < np.linalg.norm((abs(centres - anchor) - half).clip(0), axis=-1) - 1e-6
        penalty += 1.2 * beneath + 4 * by_another + 8 * (by_another & (gaps.min(1) < 3 * radius))
        best = np.where(blocked, np.inf, penalty).argmin()
        centres_taken, halves_taken = np.vstack([centres_taken, centres[best]]), np.vstack([halves_taken, half])
        lines = np.vstack([lines, paths[best]]) if is_far[best] else lines
        dx, dy = (centres[best] - anchor).tolist()
        places.append(LabelOffset(dx, dy, bool(is_far[best]), bool(by_another[best])))
    return places
