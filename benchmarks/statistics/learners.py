"""Learners that are quick enough to train a hundred thousand times, and the real images that they learn from."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from ablate.data.fashion_mnist_sample import SAMPLE

WIDEST = 64


@cache
def fashion_mnist() -> tuple[np.ndarray, np.ndarray]:
    """The whole sample: images [N, 14, 14] from 0 to 1, and labels."""
    with np.load(SAMPLE) as arrays:
        images = np.concatenate([arrays[f"{split}_images"] for split in ("train", "val", "test")])
        labels = np.concatenate([arrays[f"{split}_labels"] for split in ("train", "val", "test")])
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32) / 255, labels.astype(int)


@lru_cache(maxsize=256)
def _hidden_weights(seed: int, inputs: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(0, inputs**-0.5, (inputs, WIDEST)).astype(np.float32)


@dataclass(frozen=True)
class Learner:
    """A hidden layer that the seed draws, under a head that ridge regression fits. A wider one extends a narrower."""

    activation: str  # relu, abs or sign
    width: int
    seed: int
    ridge: float = 1.0

    def features(self, images: np.ndarray) -> np.ndarray:
        pixels = images.reshape(len(images), -1) - np.float32(0.3)
        hidden = pixels @ _hidden_weights(self.seed, pixels.shape[1])[:, : self.width]
        active = {"relu": lambda each: each.clip(0), "abs": np.abs, "sign": np.sign}[self.activation](hidden)
        return np.hstack([active, np.ones((len(active), 1), np.float32)])

    def head(self, features: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
        """Logits are features @ head."""
        gram = (features.T @ features).astype(float) + self.ridge * np.eye(features.shape[1])
        return np.linalg.solve(gram, features.T @ np.eye(classes)[labels]).astype(np.float32)
