"""A whole study, from the command to its exit, against the same trials built by hand."""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import ablate
from ablate.study.reading import to_yaml

MODEL: dict[str, Any] = {"block": "attention", "patch_size": 4, "depths": [2, 2], "heads": [2, 4]}
TRAIN: dict[str, Any] = {"epochs": 4, "batch_size": 32, "crop": "pad", "flip": True}
TRAIN |= {"optimizer": "adamw", "lr": 5e-3, "weight_decay": 0.05}  # the same on both sides, as is the start
GRID = {"embed_dim": [16, 24, 32], "mlp_ratio": [1, 2], "window_size": [2, 4]}
POINTS = [dict(zip(GRID, values, strict=True)) for values in product(*GRID.values())]


def timed(*arguments: str | Path, cpus: int | None = None) -> tuple[float, str]:
    started, limit = time.monotonic(), {"LOKY_MAX_CPU_COUNT": str(cpus)} if cpus else {}  # joblib counts the CPUs
    finished = subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, text=True, env=os.environ | limit
    )
    if finished.returncode:
        sys.exit(finished.stderr)
    return time.monotonic() - started, finished.stdout


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        space = {f"model.{key}": {"choice": values} for key, values in GRID.items()}
        file = Path(scratch, "study.yaml")
        model = MODEL | {"init": "published"}
        file.write_text(to_yaml({"model": model, "train": TRAIN, "space": space, "search": {"trials": len(POINTS)}}))
        ours, _ = timed("ablate.run", file, "--out", Path(scratch, "ours"))
        run = ablate.load_run(Path(scratch, "ours"))
        theirs, output = timed("benchmarks.speed.by_hand", Path(scratch, "theirs"))
    by_hand = json.loads(output.splitlines()[-1])
    mine = run.trials.sort_values([f"model.{key}" for key in GRID])["accuracy"].tolist()
    gaps = [100 * (a - b) for a, b in zip(mine, by_hand, strict=True)]
    spans = [(record.finished - record.seconds, record.finished) for record in run.snapshot.records]
    workers = max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)
    busy = (
        run.trials["seconds"].sum()
        / workers
        / (max(end for _, end in spans) - run.snapshot.manifest.launches[0].started)
    )
    print(f"\n{len(POINTS)} trials: ours {ours:.0f} s, by hand {theirs:.0f} s, ratio {theirs / ours:.2f}")
    print(f"Mean accuracy: ours {fmean(mine):.1%}, by hand {fmean(by_hand):.1%}", end=" ")
    print(f"(difference {fmean(gaps):+.1f} points, standard error {stdev(gaps) / len(gaps) ** 0.5:.1f})")
    print(f"From Ray's start to the last trial's end, {workers} workers trained or validated {busy:.0%} of the time")
