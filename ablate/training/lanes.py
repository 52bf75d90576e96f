"""Where a trial's work is queued. All use of CUDA's streams, graphs and random states is in this file.

Work that shares a device is written as a generator. It yields None wherever another trial may take a turn, and a
`Ready` where it has nothing to do until that is true.
"""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
from torch import Tensor, cuda

from ablate.memory import without_garbage_collection

Result = TypeVar("Result")
Ready = Callable[[], bool]
Work = Generator[Ready | None, None, Result]

STEPS_PER_MARK = 16  # a stream's queue holds one to two times as many: enough to outlast a neighbour's turn


class Lane:
    """A CPU's, on which work is done as it is asked for."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        yield

    def is_idle(self) -> bool:
        return True

    def after_step(self) -> Ready | None:
        """What to wait for, so that the host does not run far ahead of the device."""
        return None

    def clear(self) -> None:
        """Between two trials. Raises if the device can no longer be used."""


class CudaLane(Lane):
    """A stream, with its present trial's random state and graph. Reuse it: the allocator keeps its memory apart."""

    def __init__(self, index: int) -> None:
        self._index, self._stream = index, cuda.Stream(index)
        self._generator = cuda.default_generators[index]
        self._shared_state = self._generator.graphsafe_get_state()
        self._own_state = self._shared_state.clone_state()
        self._graph: cuda.CUDAGraph | None = None
        self._mark: cuda.Event | None = None
        self._steps = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        self._generator.graphsafe_set_state(self._own_state)
        try:
            with cuda.stream(self._stream):
                yield
        finally:
            self._generator.graphsafe_set_state(self._shared_state)

    def is_idle(self) -> bool:
        return self._stream.query()

    def after_step(self) -> Ready | None:
        self._steps += 1
        if self._steps % STEPS_PER_MARK:
            return None
        earlier, self._mark = self._mark, self._stream.record_event()
        return earlier.query if earlier else None

    def clear(self) -> None:
        self.drop_graph()
        self._own_state, self._mark = self._shared_state.clone_state(), None

    def random_state(self) -> Tensor:
        return self._own_state.get_state()

    def set_random_state(self, state: Tensor) -> None:
        self._own_state.set_state(state)

    def capture(self, work: Callable[[], Result]) -> Result:
        """Record what `work` queues, and run none of it. Each replay writes to the tensors that it returns."""
        free, total = cuda.mem_get_info()
        if free < total / 2:  # a capture cannot free what finished graphs left; this waits for all streams
            cuda.empty_cache()
        graph, pool = cuda.CUDAGraph(), cuda.graph_pool_handle()
        try:
            with without_garbage_collection():  # a CUDA object that is freed meanwhile could spoil the capture
                graph.capture_begin(pool)  # `torch.cuda.graph` would always stop all trials, to empty the cache
                try:
                    result = work()
                finally:
                    graph.capture_end()
        except Exception:
            self._clean_up_after(graph, pool)
            raise
        self._graph = graph
        return result

    def _clean_up_after(self, failed: cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        self._own_state = self._shared_state.clone_state()  # the old one stays in the capture for good
        self._generator.graphsafe_set_state(self._own_state)
        failed.reset()
        # In torch 2.11 the allocator stays in it too, and would never again free its cache. Later ones raise here.
        with suppress(RuntimeError):
            cuda.memory._cuda_endAllocateToPool(self._index, pool)
            cuda.memory._cuda_releasePool(self._index, pool)

    def replay(self) -> None:
        assert self._graph
        self._graph.replay()

    def drop_graph(self) -> None:
        """Before the next warm-up and never later, as a graph may take its stream's cuBLAS workspace with it."""
        self._stream.synchronize()  # a graph must outlive its queued replays
        self._graph = None


def allow_many_streams() -> None:
    """Before CUDA starts, in a process that trains. By default its streams share 8 queues, and wait on each other."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def new_lane(device: torch.device) -> Lane:
    return CudaLane(cuda.current_device()) if device.type == "cuda" else Lane()


def to_the_end(work: Work[Result], lane: Lane) -> Result:
    """With the device to itself, it need not wait: reading a result does."""
    with lane.entered():
        while True:
            try:
                next(work)
            except StopIteration as end:
                return end.value
