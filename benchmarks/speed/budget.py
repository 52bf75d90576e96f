"""A budgeted search of very short epochs, where starting, deciding and reporting could outweigh the training."""

import tempfile
from pathlib import Path
from statistics import median

import ablate
from ablate.study.reading import to_yaml
from benchmarks.speed.study import timed

WORKERS = 2
STUDY = {
    "data": {"image_size": 16, "fraction": 0.2},
    "model": {"patch_size": 4, "window_size": 2, "heads": 2},
    "train": {"epochs": 10},
    "space": {
        "model.block": {"choice": ["spatial_mlp", "attention"]},
        "model.embed_dim": {"low": 4, "high": 24, "step": 2},
        "model.depths": {"choice": [[1], [2], [1, 1]]},
        "model.mlp_ratio": {"choice": [1, 2, 4]},
    },
    "search": {"budget": "80s"},
    "resources": {"gpus_per_trial": 0},
}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "study.yaml")).write_text(to_yaml(STUDY))
        seconds, _ = timed("ablate.run", file, "--out", Path(scratch, "run"), cpus=WORKERS)
        records = ablate.load_run(Path(scratch, "run")).snapshot.records
    epochs = [epoch.seconds for record in records for epoch in record.curve]
    print(f"\n{len(records)} trials in {seconds:.0f} s: {len(epochs)} epochs of {median(epochs):.2f} s at the median")
    print(f"{WORKERS} workers trained or validated for {sum(epochs) / WORKERS / seconds:.0%} of the command's time")
