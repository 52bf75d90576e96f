"""Small data sets written to disk."""

import io
import json
import pickle
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from ablate.data.fashion_mnist_sample import SAMPLE
from ablate.data.images import scan
from ablate.data.loading import open_dataset, open_test
from ablate.study.data import DataSpec
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches

NAMES = ["top", "trouser", "pullover"]  # not in alphabetical order


def noise(seed, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def folder(root, counts, shape=(8, 8, 3)):
    """`counts` maps a folder under `root` to its number of images, all different."""
    for number, (name, count) in enumerate(counts.items()):
        for index in range(count):
            save(root / name / f"{index}.png", noise([number, index], shape))
    return root


def deep_png(path, values):
    """16-bit RGB, which Pillow cannot write."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    return path


def sheet(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in [header, *rows] if line))
    return path


def npz(path, train=23, val=7, shape=(8, 8, 3), classes=3, **changes):
    arrays = {
        "train_images": noise(0, (train, *shape)),
        "train_labels": np.arange(train) % classes,
        "val_images": noise(1, (val, *shape)),
        "val_labels": np.arange(val) % classes,
    }
    np.savez(path, **{key: value for key, value in (arrays | changes).items() if value is not None})
    return path


def spec(source, **settings):
    return DataSpec(**{"source": str(source), "image_size": 8} | settings)


def opened(source, notify=lambda message: None, **settings):
    return open_dataset(spec(source, **settings), notify)


def watch_reading(monkeypatch):
    """A list that gains the path of each image file that is opened."""
    paths, real_open, real_read = [], Image.open, scan.read_file

    def opening(file, **options):
        if not isinstance(file, io.BytesIO):
            paths.append(file)
        return real_open(file, **options)

    monkeypatch.setattr(Image, "open", opening)
    monkeypatch.setattr(scan, "read_file", lambda path: paths.append(path.decode()) or real_read(path))
    return paths


def accuracy(data):
    """Of a linear classifier, with its weights."""
    batches = Batches(data, "cpu")
    weights = torch.zeros(data.channels * 8 * 8, len(data.classes), requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.02)
    for epoch in range(3):
        for images, labels, _ in steps(batches.train(TrainSpec(batch_size=9, flip=True), 0, epoch)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(images.flatten(1) @ weights, labels).backward()
            optimizer.step()
    hits = [(images.flatten(1) @ weights).argmax(1) == labels for images, labels in batches.evaluate(data.val, 5)]
    return torch.cat(hits).float().mean().item(), weights.tolist()


def tall_frames(root):
    """16-bit frames of several heights, in a narrow range, with a bright band across the middle of the class b."""
    for split, rows in {"train": range(48), "test": range(48, 60)}.items():
        for at in rows:
            values = noise(at, (24 + at % 5, 12)).astype(np.uint16) * 20 + 20_000
            values[10:16] += 3000 * (at % 2)
            save(root / split / "ab"[at % 2] / f"{at}.png", values)
    return root


def clothes(root):
    with np.load(SAMPLE) as arrays:
        images, labels = arrays["val_images"], arrays["val_labels"]
    for label, name in enumerate(NAMES):
        for at, image in enumerate(images[labels == label][:34]):
            save(root / ("train" if at < 30 else "test") / name / f"{at}.png", image)
    return root


def files(root, split):
    return np.random.default_rng(0).permutation(sorted((root / split).glob("*/*.png"))).tolist()


def write_parquet(path, images, names=NAMES, **columns):
    cells = [{"bytes": image.read_bytes(), "path": image.name} for image in images]
    columns = {"image": cells, "label": [NAMES.index(image.parent.name) for image in images]} | columns
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table(columns).replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return path


def steps(chunks):
    """Each step's images, targets and batch size."""
    return [(*step, chunk.batch_size) for chunk in chunks for step in zip(chunk.images, chunk.targets, strict=True)]


def as_parquet(root, out, name="data/{}-0000{}-of-00002.parquet"):
    for split in ("train", "test"):
        for shard in (0, 1):
            write_parquet(out / name.format(split, shard), files(root, split)[shard::2])
    return out


def outcome(data_spec, **options):
    """All that a run would take from the data, after the pickling that sends it to a worker."""
    data = pickle.loads(pickle.dumps(open_dataset(data_spec, **options)))
    return data.classes, data.fingerprint, accuracy(data), open_test(data_spec, data, **options).digests.tolist()
