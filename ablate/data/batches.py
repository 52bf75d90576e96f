"""Normalised batches on a device, for training and for evaluation."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ablate.data import augment
from ablate.data.dataset import Dataset
from ablate.data.draws import BOX_DRAWS, Purpose, Step, share, steps
from ablate.data.randaugment import randaugment
from ablate.data.splits import Split
from ablate.data.streaming import Request, stream
from ablate.data.transfer import send
from ablate.study.train import TrainSpec

GPU_SHARE = 0.1  # of the free memory in a trial's share of a card, which a copy of the pixels may take
COPY_BYTES = 64_000_000


class Batches:
    """Keep one across trials: where a GPU has ample room, it holds a copy of the pixels there."""

    def __init__(
        self, dataset: Dataset, device: torch.device | str, *, workers: int = 0, rank: int = 0, world_size: int = 1
    ) -> None:
        self.dataset = dataset
        self.device = torch.device(device)
        self.workers, self.rank, self.world_size = workers, rank, world_size
        self._mean, self._std = per_channel(dataset.mean, self.device), per_channel(dataset.std, self.device)
        self._resident: dict[Split, Tensor] = {}
        on_gpu = self.device.type == "cuda" and not dataset.streamed
        if on_gpu and dataset.nbytes <= GPU_SHARE * _free_bytes(self.device):
            self._resident = {split: _copy(split.images, self.device) for split in (dataset.train, dataset.val)}

    def normalised_by(self, mean: list[float], std: list[float]) -> "Batches":
        """With these in place of the data's own statistics. The two share their pixels."""
        other = copy(self)
        other._mean, other._std = per_channel(mean, self.device), per_channel(std, self.device)
        return other

    def train(self, recipe: TrainSpec, seed: int, epoch: int) -> Iterator[tuple[Tensor, Tensor, int]]:
        """This rank's images and targets of each batch, and the batch's size over all ranks.

        Targets are labels, or class probabilities under Mixup or CutMix. All depends on `seed` and `epoch` alone.
        """
        split = self.dataset.train
        pairs = bool(recipe.mixup or recipe.cutmix)

        def plan() -> Iterator[Step]:
            ranks = {"rank": self.rank, "world_size": self.world_size}
            drawn = steps(len(split), recipe.batch_size, seed, epoch, pairs=pairs, **ranks)
            return islice(drawn, recipe.steps_per_epoch(len(split)))

        crop_originals = recipe.crop == "resized" and split.streamed
        requests = ((step.rows, step.uniform(Purpose.CROP, *BOX_DRAWS) if crop_originals else None) for step in plan())
        for step, pixels in zip(plan(), self._pixels(split, requests), strict=True):
            targets = send(split.labels[step.rows], self.device)
            if len(pixels):
                images, targets = self._augment(pixels, targets, recipe, step)
            else:
                images = pixels.float()
                targets = images.new_empty(0, len(self.dataset.classes)) if pairs else targets
            yield images[step.kept], targets[step.kept], len(step.batch)

    def evaluate(self, split: Split, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of the split, in order. Ranks may get different numbers of batches."""
        own = np.arange(len(split))[share(len(split), self.rank, self.world_size)]
        batches = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
        for rows, pixels in zip(batches, self._pixels(split, [(rows, None) for rows in batches]), strict=True):
            yield normalised(pixels, self._mean, self._std), send(split.labels[rows], self.device)

    def _pixels(self, split: Split, requests: Iterable[Request]) -> Iterator[Tensor]:
        if split in self._resident:
            return (self._resident[split][send(rows, self.device)] for rows, _ in requests)
        if not split.streamed:
            return (send(split.images[rows], self.device) for rows, _ in requests)
        pin = self.device.type == "cuda"
        decoded = stream(split.images, requests, self.dataset.preparation_of(split), workers=self.workers, pin=pin)
        return (send(pixels, self.device) for pixels in decoded)

    def _augment(self, pixels: Tensor, targets: Tensor, recipe: TrainSpec, step: Step) -> tuple[Tensor, Tensor]:
        if recipe.crop == "pad":
            pixels = augment.pad_crop(pixels, step)
        elif recipe.crop == "resized" and not self.dataset.streamed:
            pixels = augment.resized_crop(pixels, step)
        if recipe.flip:
            pixels = augment.flip(pixels, step)
        if recipe.randaugment:
            pixels = randaugment(pixels, recipe.randaugment, self._mean, step)
        images = normalised(pixels, self._mean, self._std)
        if recipe.erasing:
            images = augment.erase(images, recipe.erasing, step)
        if recipe.mixup or recipe.cutmix:
            return augment.mix(images, targets, len(self.dataset.classes), recipe.mixup, recipe.cutmix, step)
        return images, targets


def per_channel(statistic: list[float], device: torch.device) -> Tensor:
    """A mean or a deviation of pixels scaled to 0..1, as [C, 1, 1] in 8-bit levels."""
    return send(255 * np.array(statistic).reshape(-1, 1, 1), device)


def normalised(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)


def _copy(pixels: np.ndarray, device: torch.device) -> Tensor:
    """In pieces, because torch cannot wrap a read-only array and a whole copy on the host would double it."""
    held = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
    rows = max(1, COPY_BYTES // pixels[0].nbytes)
    for start in range(0, len(pixels), rows):
        held[start : start + rows] = torch.from_numpy(pixels[start : start + rows].copy())
    return held


def _free_bytes(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total * torch.cuda.get_per_process_memory_fraction(device.index))
