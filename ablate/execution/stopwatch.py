"""Timing models in the process that launched the command: a search's before they are trained, or a run's after."""

import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn

from ablate.console import notify
from ablate.errors import InvalidSettings
from ablate.execution.memory_use import if_out_of_memory
from ablate.formatting import RUNTIME_NAMES, counted
from ablate.models.export.onnx import as_if_trained, temporary_onnx
from ablate.models.export.runtime import require_onnx
from ablate.models.family import Architecture, DataShape
from ablate.plan.candidate import Candidate
from ablate.store.records import Latency, Timing
from ablate.study.sections import SearchSpec
from ablate.training.device import configure_process, device_called, device_name
from ablate.training.timing import onnx_timing_of, timing_of


def latency_on(device: torch.device, batch_size: int, threads: int, runtime: str, stored: Iterable[Latency]) -> Latency:
    """The stored measurement under these conditions, or else an empty one."""
    conditions = {"device": device_name(device), "batch_size": batch_size, "threads": threads, "runtime": runtime}
    empty = Latency.model_validate(conditions | {"measured": time.time(), "timings": {}})
    return next((latency for latency in stored if latency.conditions == empty.conditions), empty)


def timing_under(latency: Latency, device: torch.device, net: nn.Module, shape: DataShape, name: str) -> Timing:
    """Under that measurement's conditions. For ONNX it times the very graph that an export would hold: one for a
    fixed batch is written sooner, but also runs faster.
    """
    threads = torch.get_num_threads()
    configure_process(latency.threads)
    try:
        images = torch.randn(latency.batch_size, shape.channels, *shape.image_size, device=device)
        if latency.runtime == "torch":
            return timing_of(net.to(device), images)
        with temporary_onnx(net, shape, name) as file:
            return onnx_timing_of(file, images, latency.threads)
    finally:
        torch.set_num_threads(threads)


class Stopwatch:
    def __init__(self, search: SearchSpec, stored: Iterable[Latency]) -> None:
        if is_onnx := search.latency_runtime == "onnx":
            require_onnx("search.latency_runtime: onnx")
        try:
            self._device = device_called("cpu" if is_onnx else search.latency_device)
        except ValueError as error:
            raise InvalidSettings([("search.latency_device", str(error))]) from None
        self.latency = latency_on(
            self._device, search.latency_batch_size, search.latency_threads, search.latency_runtime, stored
        )
        self.save: Callable[[Latency], None] = lambda latency: None  # until the run folder is written
        self._by_network: dict[Architecture, Timing] = {}  # so that recipes of one network get one latency

    def milliseconds(self, key: str) -> float | None:
        return timing.median_ms if (timing := self.latency.timings.get(key)) else None

    def time(self, candidates: Sequence[Candidate]) -> None:
        if untimed := list(dict.fromkeys(c.architecture for c in candidates if c.architecture not in self._by_network)):
            runtime = RUNTIME_NAMES[self.latency.runtime]
            notify(f"Timing {counted(len(untimed), 'model')} on {self.latency.device}, in {runtime}.")
        for number, network in enumerate(untimed, 1):
            name = network.describe().label
            with if_out_of_memory("a model cannot be timed in this memory; lower search.latency_batch_size"):
                self._by_network[network] = timing = self._timing(network, name)
            if self.latency.runtime == "onnx":  # each export takes seconds
                notify(f"[{number}/{len(untimed)}] {name}: {timing.median_ms:.3g} ms")
        if timings := {candidate.key: self._by_network[candidate.architecture] for candidate in candidates}:
            self.latency = self.latency.with_timings(timings, time.time())
            self.save(self.latency)

    def _timing(self, network: Architecture, name: str) -> Timing:
        if self.latency.runtime == "torch":
            return timing_under(self.latency, self._device, network.build().eval(), network.shape, name)
        with as_if_trained(network) as net:
            return timing_under(self.latency, self._device, net, network.shape, name)
