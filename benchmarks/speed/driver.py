"""The driver's own time per trial, early and late in a study of 2,100 trivial trials."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from ablate.study.reading import to_yaml

TRIALS, WINDOW = 2100, 100
STUDY = {
    "data": {"source": "noise.npz", "image_size": 4},
    "model": {"block": "identity", "depths": [1]},
    "train": {"epochs": 1},
    "space": {"train.lr": {"low": 1e-4, "high": 1e-1, "log": True}, "model.embed_dim": {"low": 2, "high": 32}},
    "search": {"trials": TRIALS},
}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pixels = np.random.default_rng(0).integers(256, size=(60, 4, 4), dtype=np.uint8)
        np.savez(Path(scratch, "noise.npz"), train_images=pixels, train_labels=np.arange(60) % 2)
        Path(scratch, "study.yaml").write_text(to_yaml(STUDY))
        command = [sys.executable, "-m", "ablate.run", "study.yaml"]
        driver = psutil.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        spent, memory = {}, 0
        for line in driver.stderr:
            if line.startswith("["):
                spent[int(line[1:].partition("/")[0])] = sum(driver.cpu_times()[:2])
                memory = max(memory, driver.memory_info().rss)
        if driver.wait():
            sys.exit(line)
    early, late = (1000 * (spent[end] - spent[end - WINDOW]) / WINDOW for end in (WINDOW + 10, TRIALS))
    print(f"\nDriver CPU time a trial: {early:.0f} ms at the start, {late:.0f} ms after {TRIALS - WINDOW:,}.", end=" ")
    print(f"One core would sustain {1000 / early:.0f} and {1000 / late:.0f} a second. At most {memory / 1e9:.2f} GB.")
