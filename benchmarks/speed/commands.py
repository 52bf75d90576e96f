"""Each command from its start to its exit, on a small input and on large ones.

python -m benchmarks.speed.commands [FOLDER]     FOLDER keeps the inputs, for a profiler or a second time
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ablate.store.folder import Snapshot
from ablate.store.predictions import SplitLabels
from ablate.store.records import TrialRecord
from ablate.study.reading import to_yaml
from tests import fake_runs as fake

ABLATE = sys.executable, "-m", "ablate"
PHOTOS = {"small": (10, 20), "large": (1000, 50)}  # classes, and images of each
STUDY = {
    "model": {"block": "spatial_mlp", "depths": [2]},
    "train": {"epochs": 1, "batch_size": 128},
    "space": {"model.embed_dim": {"choice": [8, 16]}},
    "search": {"trials": 2},
}
WITH_IMAGES = (
    "check {0}.yaml",
    "run {0}.yaml --out out/run --in-process",
    "run {0}.yaml --out out/run --in-process",  # again, with nothing left to do
    "latency out/run",
    "confirm out/run --seeds 1 --trial 0 --in-process",
    "retrain out/run --out out/final --trial 0 --set train.epochs=1 --in-process",
    "export out/run --out out/model --trial 0",
    "export out/run --out out/onnx --trial 0 --onnx",
    "predict out/model {0} --out out/answers.csv",
    "predict out/onnx/model.onnx {0} --out out/answers.csv",
    "evaluate out/model {0}",
)
WITH_RECORDS = "table {0}", "table {0} --format latex", "figure {0} --out out/figure.pdf", "methods {0}", "report {0}"
FROM_PYTHON = "run = ablate.load_run(sys.argv[1]); run.trials, run.front, run.table, run.figures, run.predictions(0)"


def write_photos(folder: Path, classes: int, each: int) -> None:
    rng = np.random.default_rng(0)
    for label in range(classes):
        (folder / f"class{label}").mkdir(parents=True)
        for number in range(each):
            blotches = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
            blotches.resize((48, 48)).save(folder / f"class{label}" / f"{label}x{number}.jpg")
    data = {"source": folder.name, "test_fraction": 0.1}
    folder.with_suffix(".yaml").write_text(to_yaml(STUDY | {"data": data}))


def write_run(folder: Path, snapshot: Snapshot, images: int) -> None:
    """Each trial has 20 epochs, and is right on about as many images as its score says."""
    rng, data = np.random.default_rng(0), snapshot.manifest.data
    labels = np.arange(images) % 2

    def logits(record: TrialRecord, fingerprint: str) -> np.ndarray:
        is_right = rng.random(images) < record.accuracy
        return np.eye(2)[np.where(is_right, labels, 1 - labels)] + rng.random((images, 2))

    counts = {"val_images": images, "val_counts": np.bincount(labels).tolist()}
    study = {"data": {}, snapshot.manifest.kind: {}} | snapshot.manifest.study
    snapshot = fake.changed(snapshot, data=data.model_copy(update=counts), study=study)
    snapshot = fake.with_predictions(snapshot, folder, {data.fingerprint: SplitLabels(labels)}, logits)
    records = [each.model_copy(update={"curve": each.curve * 5}) for each in snapshot.records]
    fake.write(folder, replace(snapshot, records=records)).study_file.write_text(to_yaml(snapshot.manifest.study))


def made_up_runs() -> dict[str, tuple[Snapshot, int]]:
    """With the number of validation images."""
    rng = np.random.default_rng(0)
    arms = {f"ratio {ratio}": {"model.mlp_ratio": ratio} for ratio in range(1, 7)}
    conditions = {"model.embed_dim": list(range(16, 96, 8)), "train.epochs": [1, 2, 4, 8]}
    return {
        "search": (fake.search(20, mixed=False), 2000),
        "long_search": (fake.search(10_000, mixed=False), 2000),
        "grid": (fake.grid(fake.SPACE, lambda *values: 0.7 + values[2] / 1000), 50_000),
        "conditions": (fake.crossed(arms, conditions, lambda *_: rng.normal(0.7, 0.003, 5).tolist()), 50_000),
    }


def write_inputs(folder: Path) -> None:
    for name, size in PHOTOS.items():
        write_photos(folder / name, *size)
    for name, (snapshot, images) in made_up_runs().items():
        write_run(folder / name, snapshot, images)


def seconds(folder: Path, *command: str) -> str:
    environment, started = os.environ | {"ABLATE_CACHE_DIR": str(folder / "out" / "cache")}, time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)}\n{done.stderr}")
    return f"{time.perf_counter() - started:.1f}"


def show(folder: Path, commands: tuple[str, ...], inputs: list[str]) -> None:
    columns = []
    for name in inputs:
        shutil.rmtree(folder / "out", ignore_errors=True)
        (folder / "out").mkdir()
        columns.append([seconds(folder, *ABLATE, *command.format(name).split()) for command in commands])
    print(f"\n| Seconds | {' | '.join(inputs)} |\n|---{'|--:' * len(inputs)}|")
    for command, *row in zip(commands, *columns, strict=True):
        print(f"| `{command.format('INPUT')}` | {' | '.join(row)} |", flush=True)


def main(kept: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, runs = Path(kept or scratch).absolute(), ["search", "long_search", "grid", "conditions"]
        if not (folder / runs[-1]).exists():
            write_inputs(folder)
        show(folder, WITH_IMAGES, list(PHOTOS))
        show(folder, WITH_RECORDS, runs)
        row = [seconds(folder, sys.executable, "-c", f"import ablate, sys; {FROM_PYTHON}", name) for name in runs]
        print(f"| From Python | {' | '.join(row)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
