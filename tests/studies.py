"""Small studies for tests, and the command line in a process of its own."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ablate.study.reading import to_yaml

ROOT = Path(__file__).parents[1]
TINY = {"block": "spatial_mlp", "patch_size": 4, "embed_dim": 8, "depths": [2], "heads": 2, "window_size": 2}
FIRST_RECIPE = {  # the defaults of the first release
    "model": {"init": "conv_default"},
    "train": {"optimizer": "adamw", "lr": 5e-3, "weight_decay": 0.05, "lamb_clip": 1, "class_weights": "none"},
}


def write_images(path):
    from ablate.data.loading import open_dataset, open_test
    from ablate.study.data import DataSpec

    spec = DataSpec(image_size=16, fraction=0.04)
    dataset = open_dataset(spec)
    splits = {"train": (dataset.train, 1), "val": (dataset.val, 19), "test": (open_test(spec, dataset), 19)}
    arrays = {}
    for name, (split, stride) in splits.items():
        arrays |= {f"{name}_images": split.images[::stride, 0], f"{name}_labels": split.labels[::stride]}
    np.savez(path, **arrays)
    return path


def study(images, **sections):
    base = {"data": {"source": str(images), "image_size": 16}, "model": TINY, "train": {"epochs": 2, "lr": 0.01}}
    return sections | {name: section | sections.get(name, {}) for name, section in base.items()}


def write_study(path, content):
    path.write_text(to_yaml(content))
    return path


def planner_for(content, channels=1, classes=10):
    from ablate.plan.loading import load_study
    from ablate.plan.planner import Planner

    return Planner(load_study(content), channels, classes)


def start(*arguments, log, **options):
    """`python -m ablate.run`, in a process group of its own, with stderr in the file `log`."""
    with log.open("a") as errors:
        command = [sys.executable, "-m", "ablate.run", *map(str, arguments)]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True, **options
        )


def wait_for(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert process is None or process.poll() is None, f"the run ended early, with status {process.returncode}"
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def records(folder):
    from ablate.store.folder import RunFolder

    return RunFolder(folder).read().records if RunFolder(folder).is_run() else []


def without_timings(folder):
    return [r.model_dump(exclude={"finished": True, "curve": {"__all__": {"seconds"}}}) for r in records(folder)]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def command(capsys, *arguments, status=0):
    """The command line in this process. Returns its results, or its messages where it is expected to fail."""
    from ablate.cli import main

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    for number, handler in handlers.items():
        signal.signal(number, handler)
    output = capsys.readouterr()
    assert exit.value.code == status, output.err
    return output.err if status else output.out


def write_class_folders(images, root):
    """The training and validation images of the `images` fixture, as files."""
    from PIL import Image

    data = np.load(images)
    for split in ("train", "val"):
        for index, (pixels, label) in enumerate(zip(data[f"{split}_images"], data[f"{split}_labels"], strict=True)):
            (folder := root / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    return root
