"""The process's global generators, which users' code draws from too."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_everything(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class OwnRandomState:
    """One trial's state of Python's, NumPy's and torch's CPU generators. A GPU's belongs to the trial's lane."""

    def __init__(self) -> None:
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()

    @contextmanager
    def entered(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        python, numpy, cpu = self._states
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
