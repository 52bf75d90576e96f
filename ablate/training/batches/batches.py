"""Normalised batches on a device, for training and for evaluation."""

import math
from collections.abc import Hashable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import tee

import numpy as np
import torch
from torch import Tensor

from ablate.data.dataset import Dataset
from ablate.data.splits import Split
from ablate.study.train import TrainSpec
from ablate.training.batches import augment, randaugment
from ablate.training.batches.augment import normalised
from ablate.training.batches.draws import Draws, Span, share
from ablate.training.batches.streaming import Request, stream
from ablate.training.batches.transfer import Arrays, Tensors, send, send_together

GPU_SHARE = 0.1  # of the free memory in a trial's share of a card, which a copy of the pixels may take
COPY_BYTES = 64_000_000
GPU_CHUNK_BYTES = 32 * 2**20  # spreads the cost of launching each operation over many steps
CPU_CHUNK_BYTES = 3 * 2**20  # stays in the processor's cache
STREAMED_CHUNK = 256  # images; one loader decodes a whole chunk, so an epoch needs many


@dataclass(frozen=True)
class Chunk:
    """Consecutive steps of one batch size, augmented and normalised, on the device."""

    images: Tensor  # float32 [steps, own, C, H, W]; `own` is this rank's images of a batch, and may be 0
    targets: Tensor  # int64 [steps, own], or float32 [steps, own, classes] under Mixup or CutMix
    batch_size: int  # over all ranks


class Batches:
    """One serves many trials, on any CUDA streams: all that it holds is on the device once it is made."""

    def __init__(
        self, dataset: Dataset, device: torch.device | str, *, workers: int = 0, rank: int = 0, world_size: int = 1
    ) -> None:
        self.dataset = dataset
        self.device = torch.device(device)
        self.workers, self.rank, self.world_size = workers, rank, world_size
        self._mean, self._std = per_channel(dataset.mean, self.device), per_channel(dataset.std, self.device)
        self._resident: dict[Split, tuple[Tensor, Tensor]] = {}  # pixels and labels
        on_gpu = self.device.type == "cuda" and not dataset.streamed
        if on_gpu and dataset.nbytes <= GPU_SHARE * _free_bytes(self.device):
            for split in (dataset.train, dataset.val):
                self._resident[split] = _copy(split.images, self.device), torch.tensor(split.labels, device=self.device)

    def normalised_by(self, mean: list[float], std: list[float]) -> "Batches":
        """With these in place of the data's own statistics. The two share their pixels."""
        other = copy(self)
        other._mean, other._std = per_channel(mean, self.device), per_channel(std, self.device)
        return other

    def train(self, recipe: TrainSpec, seed: int, epoch: int) -> Iterator[Chunk]:
        """An epoch, which depends on `seed` and `epoch` alone. Nothing waits for the device.

        Its first chunk is its longest, and as long in every epoch. A short last batch is a chunk of its own.
        """
        split, steps = self.dataset.train, self._steps_per_chunk(recipe)
        draws = Draws(recipe, (self.dataset.channels, *self.dataset.image_size), seed, epoch)
        noise = send(draws.noise(), self.device) if recipe.erasing else None
        spans, ahead = tee(draws.spans(len(split), steps, self.rank, self.world_size))
        crop_originals = recipe.crop == "resized" and split.streamed
        requests = ((span.rows, draws.crops(span) if crop_originals else None) for span in ahead)
        for span, pixels in zip(spans, self._pixels(split, requests, steps * recipe.batch_size), strict=True):
            picked = {"rows": span.rows} if pixels is None else {"labels": split.labels[span.rows]}
            drawn = send_together({"picked": picked, **self._drawn(draws, span)}, self.device)
            yield self._made(span, pixels, drawn, noise)

    def evaluate(self, split: Split, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of the split, in order. Ranks may get different numbers of batches."""
        own = share(len(split), self.rank, self.world_size)
        parts = [slice(start, min(start + batch_size, own.stop)) for start in range(own.start, own.stop, batch_size)]
        requests = ((np.arange(part.start, part.stop), None) for part in parts)
        for part, loaded in zip(parts, self._pixels(split, requests, batch_size), strict=True):
            if loaded is None:
                pixels, labels = (held[part] for held in self._resident[split])
            else:
                pixels, labels = send(loaded, self.device), send(split.labels[part].copy(), self.device)
            yield normalised(pixels, self._mean, self._std), labels

    def _steps_per_chunk(self, recipe: TrainSpec) -> int:
        """The same on every rank."""
        dataset, own = self.dataset, math.ceil(recipe.batch_size / self.world_size)
        target_bytes = 4 * len(dataset.classes) if recipe.mixup or recipe.cutmix else 8
        limit = CPU_CHUNK_BYTES if self.device.type == "cpu" else GPU_CHUNK_BYTES
        images = limit // (4 * dataset.channels * math.prod(dataset.image_size) + target_bytes)
        return max((min(images, STREAMED_CHUNK) if dataset.streamed else images) // own, 1)

    def _pixels(self, split: Split, requests: Iterable[Request], most: int) -> Iterator[np.ndarray | None]:
        """On the host, or None where the device has the whole split. No request is for over `most` images."""
        if split in self._resident:
            return (None for _ in requests)
        if not split.streamed:
            return (split.images[rows] for rows, _ in requests)
        preparation = self.dataset.preparation_of(split)
        return stream(split.images, requests, preparation, batch_size=most, workers=self.workers)

    def _made(
        self, span: Span, loaded: np.ndarray | None, drawn: dict[Hashable, Tensors], noise: Tensor | None
    ) -> Chunk:
        split, (steps, batch_size) = self.dataset.train, span.batches.shape
        if loaded is None:
            pixels, labels = (held.index_select(0, drawn["picked"]["rows"]) for held in self._resident[split])
        else:
            pixels, labels = send(loaded, self.device), drawn["picked"]["labels"]
        images = _augmented(pixels, drawn, self._mean, self._std, noise)
        shape = steps, len(labels) // steps
        images, targets = images.unflatten(0, shape), labels.view(shape)
        if "mix" in drawn:
            images, targets = augment.mix(images, targets, len(self.dataset.classes), **drawn["mix"])
        return Chunk(images[:, span.kept], targets[:, span.kept], batch_size)

    def _drawn(self, draws: Draws, span: Span) -> dict[Hashable, Arrays]:
        """The arguments of each augmentation that the recipe asks for. RandAugment's layers go by their numbers."""
        recipe = draws.recipe
        wanted = (
            ("pad_crop", recipe.crop == "pad", draws.shifts),
            ("resized_crop", recipe.crop == "resized" and not self.dataset.streamed, draws.zooms),
            ("flip", recipe.flip, draws.flips),
            ("erase", recipe.erasing, draws.erasures),
            ("mix", recipe.mixup or recipe.cutmix, draws.mixtures),
        )
        layers = draws.layers(span) if recipe.randaugment else []
        return {**{name: draw(span) for name, on, draw in wanted if on}, **dict(enumerate(layers))}


def _augmented(
    pixels: Tensor, drawn: dict[Hashable, Tensors], mean: Tensor, std: Tensor, noise: Tensor | None
) -> Tensor:
    """From uint8 to normalised images, with every augmentation but mixing."""
    if not len(pixels):  # a short last batch can leave a rank nothing
        return pixels.float()
    if "pad_crop" in drawn:
        pixels = augment.pad_crop(pixels, **drawn["pad_crop"])
    if "resized_crop" in drawn:
        pixels = augment.resized_crop(pixels, **drawn["resized_crop"])
    if "flip" in drawn:
        pixels = augment.flip(pixels, **drawn["flip"])
    for layer in range(randaugment.LAYERS):
        if layer in drawn:
            pixels = randaugment.layer(pixels, mean, **drawn[layer])
    images = normalised(pixels, mean, std)
    return images if noise is None else augment.erase(images, noise, **drawn["erase"])


def per_channel(statistic: list[float], device: torch.device) -> Tensor:
    """A mean or a standard deviation of pixels scaled to 0..1, as [C, 1, 1] in 8-bit levels. It waits for the copy."""
    return torch.tensor([[[255 * value]] for value in statistic], dtype=torch.float32, device=device)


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
