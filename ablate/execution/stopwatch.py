"""Timing a search's models before they are trained, in the process that launched it."""

import time
from collections.abc import Callable, Iterable, Sequence

import torch

from ablate.console import notify
from ablate.errors import InvalidSettings
from ablate.execution.memory_use import if_out_of_memory
from ablate.formatting import counted
from ablate.models.family import Architecture
from ablate.plan.candidate import Candidate
from ablate.store.records import Latency, Timing
from ablate.study.sections import SearchSpec
from ablate.training.device import configure_process, device_called, device_name
from ablate.training.timing import timing_of


def latency_on(device: torch.device, batch_size: int, threads: int, stored: Iterable[Latency]) -> Latency:
    """The stored measurement under these conditions, or else an empty one."""
    empty = Latency(
        device=device_name(device), batch_size=batch_size, threads=threads, measured=time.time(), timings={}
    )
    return next((latency for latency in stored if latency.conditions == empty.conditions), empty)


class Stopwatch:
    def __init__(self, search: SearchSpec, stored: Iterable[Latency]) -> None:
        try:
            self._device = device_called(search.latency_device)
        except ValueError as error:
            raise InvalidSettings([("search.latency_device", str(error))]) from None
        self.latency = latency_on(self._device, search.latency_batch_size, search.latency_threads, stored)
        self.save: Callable[[Latency], None] = lambda latency: None  # until the run folder is written
        self._by_network: dict[Architecture, Timing] = {}  # so that recipes of one network get one latency

    def milliseconds(self, key: str) -> float | None:
        return timing.median_ms if (timing := self.latency.timings.get(key)) else None

    def time(self, candidates: Sequence[Candidate]) -> None:
        if untimed := list(dict.fromkeys(c.architecture for c in candidates if c.architecture not in self._by_network)):
            notify(f"Timing {counted(len(untimed), 'model')} on {self.latency.device}.")
        threads = torch.get_num_threads()
        configure_process(self.latency.threads)
        try:
            for network in untimed:
                size = self.latency.batch_size, network.shape.channels, *network.shape.image_size
                with if_out_of_memory("a model cannot be timed in this memory; lower search.latency_batch_size"):
                    images = torch.randn(size, device=self._device)
                    self._by_network[network] = timing_of(network.build().eval().to(self._device), images)
        finally:
            torch.set_num_threads(threads)
        if timings := {candidate.key: self._by_network[candidate.architecture] for candidate in candidates}:
            self.latency = self.latency.with_timings(timings, time.time())
            self.save(self.latency)
