"""Copies of an image at another size or JPEG quality: found by thumbnails, and confirmed on what a model sees."""

import hashlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ablate.data.dataset import Split
from ablate.data.images.decoding import decode, eight_bits
from ablate.data.images.file_index import cached_array
from ablate.data.images.preparation import Preparation
from ablate.data.sources.source import Notify, are_files

# `benchmarks.near_copies` measures these limits. They decide a run's splits, so other values need a new setting.
SIDE = 8
SKETCH = np.dtype([("thumbnail", "u1", SIDE * SIDE), ("side", "u4")])  # the original's shorter side
NEIGHBOURS = 6  # the last stands for how alike different images are; the others may be copies too
OF_NEIGHBOUR, OF_CONTRAST = 0.3, 0.25  # the most that a copy's thumbnail is off, as shares of these
CROWD, IN_A_CROWD = 0.1, 0.15  # the share of a split that makes a crowd, and OF_NEIGHBOUR there
LEVELS, LEVELS_BY_SIDE = 2.0, 56.0  # and in grey levels: errors average out over a larger image
DETAIL = 0.9  # the most that fine detail differs, as a share of it. Unrelated detail gives 1 or more.
GRAIN = 1.2  # likewise for noise. A copy that has lost it gives 1, and two shots that each have their own, 1.4.
ROUNDING = 0.75  # the noise, in grey levels, that any two 8-bit images may differ by
SPOT, TINT = 48, 8  # the most that 2 × 2 pixels differ in brightness, and a channel in its mean
FAINT, MARK = 2, 10  # at one size they differ by at most FAINT, plus MARK times what is usual along edges
COARSE = 0.5  # and the most of a difference's energy that a thumbnail shows, for images without grain
AXES, AXES_FROM = 16, 20_000  # the search runs on so many principal axes, of so many thumbnails
SLACK = 2.0  # it may give neighbours 1 + SLACK times too far, which still finds a copy that is within OF_NEIGHBOUR
QUERIES = 10_000  # at a time
EarlierSplits = Sequence[tuple[Split, Preparation]]  # what a split is checked against


def sketch_of(image: Image.Image) -> tuple[np.ndarray, int]:
    thumbnail = image.convert("L").resize((SIDE, SIDE), Image.Resampling.LANCZOS, reducing_gap=4)
    return np.frombuffer(thumbnail.tobytes(), np.uint8), min(image.size)


def near_copies(split: Split, originals: np.ndarray, earlier: EarlierSplits, notify: Notify) -> np.ndarray:
    """For each row, the row that it is a near copy of, counted through the `earlier` splits; or else -1."""
    if not are_files(originals):
        return _search(split, originals, earlier)
    content = hashlib.sha256(split.digests.tobytes())
    for each, preparation in earlier:
        content.update(repr((len(each), preparation)).encode() + each.digests.tobytes())
    return cached_array(("near copies", content.hexdigest()), lambda: _search(split, originals, earlier), notify)


def _search(split: Split, originals: np.ndarray, earlier: EarlierSplits) -> np.ndarray:
    assert split.sketches is not None
    digests = np.concatenate([each.digests for each, _ in earlier])
    rows = np.flatnonzero(~np.isin(split.digests, digests))
    distinct = np.unique(digests, return_index=True)[1]
    sketches = np.concatenate([each.sketches for each, _ in earlier if each.sketches is not None])[distinct]
    starts = np.cumsum([0, *(len(each) for each, _ in earlier)])
    nearest, crowded = candidates(split.sketches[rows], sketches)
    found = np.full(len(split), -1)
    for row, at in zip(rows.tolist(), nearest.tolist(), strict=True):
        if at < 0:
            continue
        part = np.searchsorted(starts, distinct[at], side="right") - 1
        other, preparation = earlier[part]
        stored = other.images[distinct[at] - starts[part]]
        pair = _fitted(originals[row], preparation), _fitted(stored, preparation) if other.streamed else stored
        if _same_detail(*pair, {int(split.sketches["side"][row]), int(sketches["side"][at])}, crowded):
            found[row] = distinct[at]
    return found


def near_pairs(split: Split, preparation: Preparation, notify: Notify) -> np.ndarray:
    """The rows [pairs, 2] of one split that are near copies of each other."""
    if split.checksums is None or not split.checksums.any():  # they are no files
        return _search_within(split, preparation)
    key = "near pairs", repr(preparation), hashlib.sha256(split.digests.tobytes()).hexdigest()
    return cached_array(key, lambda: _search_within(split, preparation), notify)


def _search_within(split: Split, preparation: Preparation) -> np.ndarray:
    assert split.sketches is not None
    distinct, sides = np.unique(split.digests, return_index=True)[1], split.sketches["side"]
    if len(distinct) < 2:
        return np.zeros((0, 2), np.int64)
    near, crowded = _outstanding(split.sketches[distinct])
    rows, ranks = np.nonzero(near >= 0)
    pairs = np.unique(np.sort(distinct[np.stack([rows, near[rows, ranks]], axis=1)]), axis=0)

    def pixels(row: int) -> np.ndarray:
        return _fitted(split.images[row], preparation) if split.streamed else split.images[row]

    confirmed = [_same_detail(pixels(a), pixels(b), {int(sides[a]), int(sides[b])}, crowded) for a, b in pairs]
    return pairs[np.array(confirmed, bool)]


def candidates(sketches: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, bool]:
    """For each sketch, the one `among` the others that is close and far closer than the rest, or else -1.

    Also whether the sketches are a crowd: many are close without standing out, so that some stand out by chance.
    """
    near, crowded = _outstanding(sketches, among)
    return near[:, 0], crowded


def _outstanding(sketches: np.ndarray, among: np.ndarray | None = None) -> tuple[np.ndarray, bool]:
    """As `candidates`, for each of a sketch's neighbours, the nearest first. Without `among`, among one another."""
    from scipy.spatial import KDTree  # slow to import, and later launches seldom get here

    itself = int(among is None)
    among = sketches if among is None else among
    theirs, kept = among["thumbnail"], min(NEIGHBOURS, len(among) - itself)
    sample = theirs[:: 1 + len(theirs) // AXES_FROM].astype(float)
    sample -= sample.mean(axis=0)
    axes = np.linalg.eigh(sample.T @ sample)[1][:, -AXES:]
    projected = np.concatenate([theirs[at : at + QUERIES] @ axes for at in range(0, len(theirs), QUERIES)])
    tree, found = KDTree(projected, leafsize=32, balanced_tree=False), np.full((len(sketches), kept), -1)
    shares = np.zeros(found.shape)
    for start in range(0, len(sketches), QUERIES):
        ours, sides = (sketches[key][start : start + QUERIES].astype(float) for key in ("thumbnail", "side"))
        wanted = list(range(1, min(2 * NEIGHBOURS, len(theirs)) + 1))  # spare ones, as the axes hold only a part
        near = tree.query(ours @ axes, wanted, eps=SLACK)[1]
        distances = np.sqrt(((theirs[near] - ours[:, None]) ** 2).mean(axis=2))  # [queries, wanted]
        if itself:
            distances[near == start + np.arange(len(near))[:, None]] = np.inf
        order = distances.argsort(axis=1, kind="stable")[:, :kept]
        near, distances = (np.take_along_axis(each, order, axis=1) for each in (near, distances))
        usual = distances[:, -1:]
        levels = LEVELS + LEVELS_BY_SIDE / np.minimum(sides[:, None], among["side"][near])
        close = distances < np.minimum(levels, OF_CONTRAST * ours.std(axis=1, keepdims=True))
        found[start : start + QUERIES] = np.where(close, near, -1)
        shares[start : start + QUERIES] = np.divide(distances, usual, out=np.ones_like(distances), where=usual > 0)
    crowded = bool(((found[:, 0] >= 0) & (shares[:, 0] >= OF_NEIGHBOUR)).sum() > CROWD * len(found))
    return np.where((shares < (IN_A_CROWD if crowded else OF_NEIGHBOUR)), found, -1), crowded


def _fitted(stored: np.ndarray, preparation: Preparation) -> np.ndarray:
    return preparation.fitted(eight_bits(decode(stored), preparation.pixel_range))


def _same_detail(first: np.ndarray, second: np.ndarray, sides: set[int], crowded: bool) -> bool:
    """Of two images [C, H, W], whose originals had these shorter `sides`."""
    if np.abs(first.mean(axis=(1, 2)) - second.mean(axis=(1, 2))).max() > TINT:
        return False
    scale = min(1, min(sides) / min(first.shape[1:]))
    size = round(first.shape[2] * scale), round(first.shape[1] * scale)
    images = (Image.fromarray(each.transpose(1, 2, 0) if len(each) == 3 else each[0]) for each in (first, second))
    greys = [image.convert("L").resize(size, Image.Resampling.BICUBIC) for image in images]
    a, b = (np.asarray(grey, float) for grey in greys)
    spot = np.abs(np.subtract(*(np.asarray(grey.reduce(2), int) for grey in greys))).max()
    grain = max(_grain(a), _grain(b))
    if len(sides) == 1:  # then a copy differs by compression, which shows along all edges and hardly in a thumbnail
        slopes = np.hypot(np.diff(a, axis=0, prepend=a[:1]), np.diff(a, axis=1, prepend=a[:, :1]))
        is_marked = spot > FAINT + MARK * np.abs(a - b)[slopes >= slopes.mean()].mean()
        if is_marked or (grain < ROUNDING and (crowded or _is_coarse(a - b))):  # ramps have no detail to be told by
            return False
    same_grain = _grain(a - b) < max(GRAIN * grain, ROUNDING)
    return bool(spot <= SPOT and same_grain and _detail(a - b) < DETAIL * max(_detail(a), _detail(b)))


def _is_coarse(difference: np.ndarray) -> bool:
    thumbnail = Image.fromarray(difference.astype(np.float32)).resize((SIDE, SIDE), Image.Resampling.LANCZOS)
    return bool(np.mean(np.asarray(thumbnail) ** 2) > COARSE * np.mean(difference**2) + 1 / 12)  # rounding's variance


def _grain(pixels: np.ndarray) -> float:
    """The noise in grey levels, by Immerkær's filter, to which shapes and edges add little."""
    filtered = np.diff(np.diff(pixels, 2, axis=0), 2, axis=1)
    return float(np.abs(filtered).sum() / max(filtered.size, 1) * np.sqrt(np.pi / 2) / 6)


def _detail(pixels: np.ndarray) -> float:
    return float(np.hypot(np.linalg.norm(np.diff(pixels, axis=0)), np.linalg.norm(np.diff(pixels, axis=1))))
