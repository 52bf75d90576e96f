"""Which splits are kept on a GPU. It needs no torch, so whoever plans a card's trials can ask too."""

import math

from ablate.data.splits import Dataset, Split

CARD_SHARE = 0.5  # of a card's memory, that pixels may take; the rest is for training


def resident_splits(dataset: Dataset, card_bytes: float, test: Split | None = None) -> list[Split]:
    """As many as fit, the most read first. Streamed ones count too: they are decoded once, on to the card."""
    # Streamed training images that are cropped from their originals would be decoded for nothing.
    train = None if dataset.streamed and dataset.originals else dataset.train
    kept, room = [], CARD_SHARE * card_bytes
    for split in filter(None, (train, dataset.val, test)):
        if (nbytes := _bytes_of(dataset, split)) <= room:
            kept.append(split)
            room -= nbytes
    return kept


def resident_bytes(dataset: Dataset, card_bytes: float, test: Split | None = None) -> int:
    """What the data takes of a card that has `card_bytes` free."""
    return sum(_bytes_of(dataset, split) for split in resident_splits(dataset, card_bytes, test))


def _bytes_of(dataset: Dataset, split: Split) -> int:
    return len(split) * dataset.channels * math.prod(dataset.image_size) + split.labels.nbytes
