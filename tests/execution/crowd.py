"""Models for trials that share a worker."""

import json
import os
import random
import time
from pathlib import Path

import numpy as np
from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes, dropout=0.0, draws=False):
        super().__init__()
        self.hidden, self.drop, self.head = nn.Linear(256, 16), nn.Dropout(dropout), nn.Linear(16, num_classes)
        self.draws = draws

    def forward(self, images):
        x = self.drop(self.hidden(images.flatten(1)).relu())
        if self.draws and self.training:
            x = x * random.uniform(0.5, 1.5) + float(np.random.randn())
        return self.head(x)


class Meeting(Net):
    """In a worker, it notes its card, and is slow until each of `cards` has a trial. It may end its process."""

    def __init__(self, num_classes, notes="", cards=0, fatal=False):
        super().__init__(num_classes)
        self.notes, self.cards, self.fatal = Path(notes), cards, fatal

    def forward(self, images):
        if self.training and len(images) > 2:  # and not when it is probed
            import ray

            (self.notes / f"{os.getpid()}-{id(self)}.note").write_text(json.dumps(ray.get_gpu_ids()))
            if len({note.read_text() for note in self.notes.glob("*.note")} - {""}) < self.cards:
                time.sleep(0.3)
            if self.fatal:
                os._exit(1)
        return super().forward(images)


def mixed_ablation(images):
    """Stochastic depth, dropout, Python's and NumPy's generators, and two precisions."""
    from tests.studies import study

    own = {"model.factory": f"{__file__}:Net"}
    arms = {
        "plain": {},
        "depth": {"model.drop_path": 0.3, "model.block": "attention", "train.precision": "fp32"},
        "dropout": own | {"model.args.dropout": 0.3, "train.optimizer": "lion"},
        "python": own | {"model.args.draws": True},
    }
    train = {"epochs": 3, "batch_size": 48, "crop": "pad", "flip": True, "mixup": 0.2}
    return study(images, train=train, ablation={"arms": arms, "seeds": 2}, resources={"gpus_per_trial": 0})
