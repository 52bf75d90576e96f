"""Normalised batches on a device, for training and for evaluation."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ablate.data.dataset import Dataset
from ablate.data.draws import BOX_DRAWS, Purpose, Step, share, steps
from ablate.data.splits import Split
from ablate.study.train import TrainSpec
from ablate.training.batches import augment
from ablate.training.batches.augment import Transform
from ablate.training.batches.randaugment import randaugment
from ablate.training.batches.streaming import Request, stream
from ablate.training.batches.transfer import Parcel, send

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
        for step, pixels in zip(plan(), self._pixels(split, requests, recipe.batch_size), strict=True):
            parcel = Parcel()
            transforms, to_targets = self._augmentation(recipe, step, parcel)
            images, labels = self._sent(split, step.rows, pixels, parcel)
            for transform in transforms:
                images = transform(images)
            yield images[step.kept], to_targets(labels)[step.kept], len(step.batch)

    def evaluate(self, split: Split, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of the split, in order. Ranks may get different numbers of batches."""
        own = np.arange(len(split))[share(len(split), self.rank, self.world_size)]
        batches = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
        requests = [(rows, None) for rows in batches]
        for rows, pixels in zip(batches, self._pixels(split, requests, batch_size), strict=True):
            images, labels = self._sent(split, rows, pixels, Parcel())
            yield self._normalised(images), labels

    def _pixels(self, split: Split, requests: Iterable[Request], batch_size: int) -> Iterator[np.ndarray | None]:
        """Each batch on the host, or None where the device has the whole split."""
        if split in self._resident:
            return (None for _ in requests)
        if not split.streamed:
            return (split.images[rows] for rows, _ in requests)
        preparation = self.dataset.preparation_of(split)
        return stream(split.images, requests, preparation, batch_size=batch_size, workers=self.workers)

    def _sent(self, split: Split, rows: np.ndarray, pixels: np.ndarray | None, parcel: Parcel) -> tuple[Tensor, Tensor]:
        """Send the parcel, and give these rows' pixels and labels on the device."""
        labels, indices = parcel.add(split.labels[rows]), parcel.add(rows)
        parcel.send(self.device)
        return self._resident[split][indices()] if pixels is None else send(pixels, self.device), labels()

    def _normalised(self, pixels: Tensor) -> Tensor:
        return normalised(pixels, self._mean, self._std)

    def _augmentation(self, recipe: TrainSpec, step: Step, parcel: Parcel) -> tuple[list[Transform], Transform]:
        """What takes the step's pixels to its images, and its labels to its targets."""
        dataset, transforms = self.dataset, []
        shape = (dataset.channels, *dataset.image_size)
        if len(step.rows):  # a short last batch can leave a rank nothing
            if recipe.crop == "pad":
                transforms.append(augment.pad_crop(shape, step, parcel))
            elif recipe.crop == "resized" and not dataset.streamed:
                transforms.append(augment.resized_crop(shape, step, parcel))
        if recipe.flip:
            transforms.append(augment.flip(step, parcel))
        if recipe.randaugment:
            transforms += randaugment(recipe.randaugment, shape, self._mean, step, parcel)
        transforms.append(self._normalised)
        if recipe.erasing:
            transforms.append(augment.erase(recipe.erasing, shape, step, parcel))
        if not (recipe.mixup or recipe.cutmix):
            return transforms, lambda labels: labels
        mixed, probabilities = augment.mix(recipe.mixup, recipe.cutmix, len(dataset.classes), shape, step, parcel)
        return [*transforms, mixed], probabilities


def per_channel(statistic: list[float], device: torch.device) -> Tensor:
    """A mean or a standard deviation of pixels scaled to 0..1, as [C, 1, 1] in 8-bit levels."""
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
