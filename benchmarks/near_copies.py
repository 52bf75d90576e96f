"""False matches and recall of the search for near copies: `python -m benchmarks.near_copies [SOURCE]`.

`--scale N` times the search among N made-up thumbnails instead.
"""

import argparse
import io
import time
from collections.abc import Callable

import numpy as np
from PIL import Image

from ablate.data.images.decoding import decode, eight_bits
from ablate.data.loading import open_dataset, open_test
from ablate.data.near_copies import SKETCH, candidates
from ablate.data.sources.opening import open_source
from ablate.data.sources.source import LabelledImages, silent
from ablate.study.data import DataSpec

COPIES = 500
Items = list[tuple[Image.Image, int]]


def as_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file).convert(image.mode)


def resized(image: Image.Image, factor: float, how: str = "BICUBIC") -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling[how])


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG quality 90": lambda image: as_jpeg(image, 90),
    "JPEG quality 60": lambda image: as_jpeg(image, 60),
    "JPEG quality 30": lambda image: as_jpeg(image, 30),
    "Twice the size, bilinear": lambda image: resized(image, 2, "BILINEAR"),
    "Three quarters, then quality 75": lambda image: as_jpeg(resized(image, 0.75), 75),
    "Half the size, bicubic": lambda image: resized(image, 0.5),
    "Half the size, bilinear": lambda image: resized(image, 0.5, "BILINEAR"),
    "1.5 times, nearest pixel": lambda image: resized(image, 1.5, "NEAREST"),
}


def measure(train: Items, val: Items, test: Items) -> None:
    near, exact = DataSpec(), DataSpec(duplicates="exact")
    data, whole = (open_dataset(spec, datasets={"train": train, "val": val}) for spec in (near, exact))

    def kept(items: Items, spec: DataSpec = near) -> int:
        return len(open_test(spec, data, datasets={"train": train, "test": items}) or ())

    # Each counts as false, although some of the data's own images are true copies.
    scored = len(whole.val) + kept(test, exact)
    print(f"Matches among {scored:,} validation and test images: {scored - len(data.val) - kept(test)}")
    chosen, others = np.random.default_rng(1).permutation(len(train))[:COPIES], test[:50]  # so that some are left
    for name, change in CHANGES.items():
        missed = kept([(change(train[row][0]), train[row][1]) for row in chosen] + others) - kept(others)
        print(f"{name}: {1 - missed / len(chosen):.1%} found")


def items_of(part: LabelledImages | None) -> Items:
    assert part, "the source needs a validation and a test split"
    return [(eight_bits(decode(image), None), label) for image, label in zip(part.images, part.labels, strict=True)]


def time_search(count: int) -> None:
    """Noise has no main axes and no close neighbours, which is the hardest case for a tree."""
    rng, sketches = np.random.default_rng(0), np.zeros(count + count // 10, SKETCH)
    sketches["thumbnail"], sketches["side"] = rng.integers(256, size=sketches["thumbnail"].shape, dtype="u1"), 224
    planted = np.arange(count, len(sketches), 100)
    sketches["thumbnail"][planted] = sketches["thumbnail"][planted - count] ^ 1
    started = time.process_time()
    found = (candidates(sketches[count:], sketches[:count])[0] >= 0).sum()
    print(
        f"{count // 10:,} among {count:,}: {time.process_time() - started:.1f} s, {found:,} of {len(planted):,} found"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="fashion_mnist_sample")
    parser.add_argument("--scale", type=int)
    arguments = parser.parse_args()
    if arguments.scale:
        return time_search(arguments.scale)
    with open_source(DataSpec(source=arguments.source), silent, None) as source:
        measure(*(items_of(source.read(split)) for split in ("train", "val", "test")))


if __name__ == "__main__":
    main()
