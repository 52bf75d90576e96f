"""`train.teacher`: an export whose logits a trial learns from. Only code that the study names is run."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from ablate.errors import InputError
from ablate.formatting import listed
from ablate.models.export.config import WEIGHTS, Config, read_config
from ablate.models.family import DataShape
from ablate.models.pretrained.weights import StateDict, require_match
from ablate.models.resizing import Resize
from ablate.training.batches.batches import per_channel


@dataclass(frozen=True, eq=False)
class Teacher:
    """As plain values, so that it can travel to a machine that lacks the folder."""

    config: Config
    state: StateDict
    digest: str  # of all that decides its logits, besides its code

    @classmethod
    def read(cls, folder: str) -> Self:
        config, file = read_config(folder), Path(folder, WEIGHTS)
        try:
            state = safetensors.torch.load(content := file.read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"cannot read {file}: {error}") from error
        # Without the settings that are off, so that a later release's new ones change no digest.
        model = {key: value for key, value in config.model.items() if value}
        steps = config.preprocessing
        description = repr([model, steps.image_size, steps.mean, steps.std])
        return cls(config, state, hashlib.sha256(content + description.encode()).hexdigest())

    def require_fit(self, shape: DataShape, classes: Sequence[str]) -> None:
        theirs = self.config.classes
        if len(theirs) != shape.classes or (classes and theirs != list(classes)):
            raise InputError(f"its classes, {listed(theirs)}, are not the data's")
        if (channels := self.config.preprocessing.channels) != shape.channels:
            raise InputError(f"its images have other channels; set data.channels: {channels}")

    def built_by(self, factory: str | None) -> Config:
        """With `train.teacher_factory` in place of the code that the export names."""
        return (
            self.config.model_copy(update={"model": self.config.model | {"factory": factory}})
            if factory
            else self.config
        )

    def build(self, factory: str | None, device: torch.device) -> "TeacherNetwork":
        return TeacherNetwork(self.built_by(factory), self.state, device)


class TeacherNetwork:
    def __init__(self, config: Config, state: StateDict, device: torch.device) -> None:
        architecture, steps = config.architecture(), config.preprocessing
        self.net, self.uses_outside_code = architecture.build(), architecture.uses_outside_code
        require_match(self.net, state)
        self.net.load_state_dict(state)
        self.net.to(device).eval()
        self._mean, self._std = (per_channel(values, device) / 255 for values in (steps.mean, steps.std))
        self._resize = Resize(steps.image_size)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """The logits for images from 0 to 1, of any size."""
        (images,) = self._resize(self.net, ((pixels - self._mean) / self._std,))
        return self.net(images)
