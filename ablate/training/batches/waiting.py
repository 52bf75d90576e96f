"""Tells the user, once, that training waits for its loaders."""

from collections.abc import Iterable, Iterator
from time import perf_counter

import numpy as np
import torch

from ablate.console import notify

WINDOW_SECONDS = 10
WORTH_SAYING = 0.25  # of a window


class LoaderStalls:
    """One clock for all the trials of a process, since they take turns and a wait of one is a wait of all."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.said = device, False
        self._since: float | None = None
        self._waited = 0.0

    def watched(self, loaded: Iterable[np.ndarray], advice: str) -> Iterator[np.ndarray]:
        """The wait for an epoch's first images is left out: more loaders would not shorten it."""
        asked = None
        for pixels in loaded:
            if asked is not None and not self.said:
                self._count(asked, perf_counter(), advice)
            yield pixels
            asked = perf_counter()

    def _count(self, asked: float, now: float, advice: str) -> None:
        self._since = asked if self._since is None else self._since
        if not is_busy(self.device):
            self._waited += now - asked
        if now - self._since >= WINDOW_SECONDS:
            self.said = self._waited > WORTH_SAYING * (now - self._since)
            self._since, self._waited = now, 0.0
            if self.said:
                notify(f"Training is waiting for its images to be decoded. {advice}")


def is_busy(device: torch.device) -> bool:
    """The host runs ahead of a GPU, so its waiting costs nothing while steps are queued. Asking does not wait."""
    return device.type == "cuda" and not torch.cuda.current_stream(device).query()
