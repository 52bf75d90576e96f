"""A plugin whose mixer misbehaves in training, as its option says."""

import os
import time
from pathlib import Path

import torch

import ablate


@ablate.register_mixer("troubled", options={"trouble": "none", "folder": ""}, ignores=["heads", "position"])
class Troubled(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.trouble, self.folder, self.steps = spec.options["trouble"], Path(spec.options["folder"]), 0

    def forward(self, x, allowed):
        if not self.training:
            return x
        self.steps += 1
        if self.trouble == "raise":
            raise ValueError("this mixer is broken")
        if self.trouble == "memory" and len(x) > 8:
            raise torch.OutOfMemoryError("out of memory")
        if self.trouble == "hang":
            time.sleep(600)
        if self.trouble == "tear" and self.steps == 20 and not (self.folder / "torn").exists():  # in its second epoch
            (self.folder / "torn").touch()
            for checkpoint in self.folder.glob("*/checkpoints/*.checkpoint"):
                checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
            raise OSError("a crash that tore the checkpoint")
        if self.trouble == "gate" and self.steps == 20:  # holds a trial in its second epoch until the test lets go
            (self.folder / f"waiting-{os.getpid()}").write_text(os.environ.get("TEST_NODE", ""))
            while not (self.folder / "open").exists():
                time.sleep(0.05)
        return x * torch.nan if self.trouble == "nan" else x
