"""Normalised batches on a device, for training and for evaluation."""

import math
from collections.abc import Hashable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ablate.data.dataset import Dataset, Split, resident_splits
from ablate.study.train import TrainSpec
from ablate.training.batches import augment, randaugment
from ablate.training.batches.augment import normalised
from ablate.training.batches.draws import Draws, Span, share
from ablate.training.batches.streaming import Selection, stream
from ablate.training.batches.transfer import Arrays, Tensors, send, send_together
from ablate.training.batches.waiting import LoaderStalls

COPY_BYTES = 64_000_000
GPU_CHUNK_BYTES = 32 * 2**20  # spreads the cost of launching each operation over many steps
CPU_CHUNK_BYTES = 2 * 2**20  # stays in the processor's cache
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
        self,
        dataset: Dataset,
        device: torch.device | str,
        *,
        workers: int = 0,
        rank: int = 0,
        world_size: int = 1,
        test: Split | None = None,
        keeps_pixels: bool = True,
    ) -> None:
        """A GPU keeps the splits that it has room for, `test` among them."""
        self.dataset = dataset
        self.device = torch.device(device)
        self.workers, self.rank, self.world_size = workers, rank, world_size
        self._mean, self._std = per_channel(dataset.mean, self.device), per_channel(dataset.std, self.device)
        self._resident: dict[Split, tuple[Tensor, Tensor]] = {}  # pixels and labels
        for split in resident_splits(dataset, _free_bytes(self.device) if keeps_pixels else 0, test):
            self._resident[split] = self._held(split), torch.tensor(split.labels, device=self.device)
        self._stalls = LoaderStalls(self.device)

    @property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation, as `per_channel` gives them."""
        return self._mean, self._std

    def normalised_by(self, mean: list[float], std: list[float]) -> "Batches":
        """With these in place of the data's own statistics. The two share their pixels."""
        other = copy(self)
        other._mean, other._std = per_channel(mean, self.device), per_channel(std, self.device)
        return other

    def train(self, recipe: TrainSpec, seed: int, epoch: int) -> Iterator[Chunk]:
        """An epoch, which depends on `seed` and `epoch` alone. Nothing waits for the device.

        Its first chunk is its longest, and as long in every epoch. A short last batch is a chunk of its own.
        """
        dataset = self.dataset
        crops_originals = recipe.crop == "resized" and dataset.crops_originals
        split = dataset.originals if crops_originals and dataset.originals else dataset.train
        if crops_originals and not split.streamed:
            raise ValueError("`crop: resized` needs these images' originals: open the data with `cropped=True`")
        resident = split in self._resident and not crops_originals
        decoded = split.streamed and not resident
        steps = self._steps_per_chunk(recipe, decoded)
        draws = Draws(recipe, (dataset.channels, *dataset.image_size), seed, epoch)
        noise = send(draws.noise(), self.device) if recipe.erasing else None
        spans = list(draws.spans(len(split), steps, self.rank, self.world_size))
        loaded: Iterable[np.ndarray | None] = [None] * len(spans)
        if not resident:
            selections = ((span.rows, self._crops(span, draws) if crops_originals else None) for span in spans)
            loaded = self._loaded(split, selections, steps * recipe.batch_size)
            if decoded and self.rank == 0:
                loaded = self._stalls.watched(loaded, self._advice(crops_originals))
        for span, pixels in zip(spans, loaded, strict=True):
            picked = {"rows": span.rows} if pixels is None else {"labels": split.labels[span.rows]}
            drawn = send_together({"picked": picked, **self._drawn(draws, span)}, self.device)
            yield self._made(span, pixels, drawn, noise)

    def evaluate(self, split: Split, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of the split, in order. Ranks may get different numbers of batches."""
        own = share(len(split), self.rank, self.world_size)
        parts = [slice(start, min(start + batch_size, own.stop)) for start in range(own.start, own.stop, batch_size)]
        if split in self._resident:
            pixels, labels = self._resident[split]
            yield from ((normalised(pixels[part], self._mean, self._std), labels[part]) for part in parts)
            return
        selections = ((np.arange(part.start, part.stop), None) for part in parts)
        for part, loaded in zip(parts, self._loaded(split, selections, batch_size), strict=True):
            images = normalised(send(loaded, self.device), self._mean, self._std)
            yield images, send(split.labels[part].copy(), self.device)

    def _held(self, split: Split) -> Tensor:
        """The split's pixels on the device. They go in pieces, as a whole copy might not fit the host."""
        shape = self.dataset.channels, *self.dataset.image_size
        held = torch.empty((len(split), *shape), dtype=torch.uint8, device=self.device)
        most = max(COPY_BYTES // math.prod(shape), 1)
        if split.streamed:
            most = min(most, STREAMED_CHUNK)
        selections = ((np.arange(start, min(start + most, len(split))), None) for start in range(0, len(split), most))
        for piece, pixels in zip(held.split(most), self._loaded(split, selections, most), strict=True):
            piece.copy_(torch.from_numpy(pixels))
        return held

    def _crops(self, span: Span, draws: Draws) -> np.ndarray:
        assert self.dataset.original_sizes is not None
        return self.dataset.preparation.random_crops(self.dataset.original_sizes[span.rows], draws.crops(span))

    def _advice(self, crops_originals: bool) -> str:
        loaders = f"Raise resources.loader_workers (now {self.workers})"
        if crops_originals:  # no cache would help
            return f"{loaders}: `crop: resized` decodes each original in every epoch."
        dataset = self.dataset
        nbytes = (len(dataset.train) + len(dataset.val)) * dataset.channels * math.prod(dataset.image_size)
        return f"{loaders}, or raise data.cache_bytes to {math.ceil(nbytes / 1e8) / 10:g}e9 to keep them in memory."

    def _steps_per_chunk(self, recipe: TrainSpec, decoded: bool) -> int:
        """The same on every rank."""
        dataset, own = self.dataset, math.ceil(recipe.batch_size / self.world_size)
        target_bytes = 4 * len(dataset.classes) if recipe.mixup or recipe.cutmix else 8
        limit = CPU_CHUNK_BYTES if self.device.type == "cpu" else GPU_CHUNK_BYTES
        images = limit // (4 * dataset.channels * math.prod(dataset.image_size) + target_bytes)
        return max((min(images, STREAMED_CHUNK) if decoded else images) // own, 1)

    def _loaded(self, split: Split, selections: Iterable[Selection], most: int) -> Iterator[np.ndarray]:
        """Each selection's pixels on the host, made once they are asked for. None is for over `most` images."""
        if not split.streamed:
            return (split.images[rows] for rows, _ in selections)
        preparation = self.dataset.preparation_of(split)
        return stream(split, selections, preparation, batch_size=most, workers=self.workers)

    def _made(
        self, span: Span, loaded: np.ndarray | None, drawn: dict[Hashable, Tensors], noise: Tensor | None
    ) -> Chunk:
        split, (steps, batch_size) = self.dataset.train, span.batches.shape
        if loaded is None:
            pixels, labels = (held.index_select(0, drawn["picked"]["rows"]) for held in self._resident[split])
        else:
            pixels, labels = send(loaded, self.device).contiguous(), drawn["picked"]["labels"]
        images = _augmented(pixels, drawn, self._mean, self._std, noise)
        shape = steps, len(labels) // steps
        images, targets = images.unflatten(0, shape), labels.view(shape)
        if "mix" in drawn:
            images, targets = augment.mix(images, targets, len(self.dataset.classes), **drawn["mix"])
        return Chunk(images[:, span.kept], targets[:, span.kept], batch_size)

    def _drawn(self, draws: Draws, span: Span) -> dict[Hashable, Arrays]:
        """The arguments of each augmentation that the recipe asks for. RandAugment's layers go by their numbers."""
        recipe = draws.recipe
        drawn: dict[Hashable, Arrays] = {}
        if recipe.crop == "pad":
            drawn["pad_crop"] = draws.shifts(span)
        if recipe.crop == "resized" and not self.dataset.crops_originals:
            drawn["resized_crop"] = draws.zooms(span)
        if recipe.flip:
            drawn["flip"] = draws.flips(span)
        if recipe.randaugment:
            drawn.update(enumerate(draws.layers(span)))
        if recipe.erasing:
            drawn["erase"] = draws.erasures(span)
        if recipe.mixup or recipe.cutmix:
            drawn["mix"] = draws.mixtures(span)
        return drawn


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
    return images if noise is None else augment.erase_(images, noise, **drawn["erase"])


def per_channel(statistic: list[float], device: torch.device) -> Tensor:
    """A mean or a standard deviation of pixels scaled to 0..1, as [C, 1, 1] in 8-bit levels. It waits for the copy."""
    return torch.tensor([[[255 * value]] for value in statistic], dtype=torch.float32, device=device)


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()  # or what earlier trials left would count as used
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total * torch.cuda.get_per_process_memory_fraction(device.index))
