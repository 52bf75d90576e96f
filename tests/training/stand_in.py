"""CUDA's streams and graphs, played on a CPU, under the product's own `CudaLane`.

A capture records each operation with its Python arguments and the memory that it touches, and leaves no effect. A
replay runs exactly those operations on that memory. So a frozen number trains wrongly, as it would on a card, and
reading freed memory is an error.
"""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ablate.training import lanes

aten = torch.ops.aten
RESHAPING = (aten.set_, aten.resize_)


class Operations(TorchDispatchMode):
    """Lists those that the host launches. A replay's are not among them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **kwargs or {})


@dataclass
class Address:
    storage: weakref.ref
    dtype: torch.dtype
    layout: tuple

    def tensor(self):
        storage = self.storage()
        assert storage is not None, "the graph reads memory that has been freed"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Graph(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card, self.calls, self.replays = card, [], 0
        self.pool, self.before, self.is_spoilt = {}, {}, False

    def address(self, tensor, is_result=False):
        storage = tensor.untyped_storage()
        if id(storage) not in self.pool and id(storage) not in self.before:
            if is_result:
                self.pool[id(storage)] = storage
            else:
                self.before[id(storage)] = storage, storage.clone()
        return Address(weakref.ref(storage), tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "profiler":
            return func(*args, **kwargs or {})
        masks = func is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        sized = torch.Tag.dynamic_output_shape in func.tags and (masks or func is not aten.index.Tensor)
        if sized or torch.Tag.data_dependent_output in func.tags or (func is aten.lift_fresh.default and args[0].ndim):
            self.is_spoilt = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if func is aten.lift_fresh.default:  # a number, which a kernel takes by value
            self.pool[None, len(self.calls)] = args[0]
        given = tree_map_only(torch.Tensor, self.address, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        if not (func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket in RESHAPING):
            made = [self.address(t, is_result=True) for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.calls.append((func, given, made, torch.is_grad_enabled()))
        return result

    def reset(self):
        self.calls = []

    def capture_begin(self, pool):
        self.card.recording.add(pool)
        self.handle = pool
        assert self.card.current, "a graph cannot be captured on the default stream"
        self.stream, self.random = self.card.current, torch.get_rng_state()
        self.generator = self.card.default_generators[0].state
        self.generator.is_capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for storage, content in self.before.values():
            storage.copy_(content)
        for key, storage in self.pool.items():
            if isinstance(key, int):
                storage.fill_(255)  # NaN, or -1
        self.before = {}
        torch.set_rng_state(self.random)
        if self.is_spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self.generator.is_capturing = False
        self.card.recording.remove(self.handle)
        self.card.captures += 1

    def replay(self):
        assert self.card.current is self.stream and self.card.default_generators[0].state is self.generator
        self.card.replays += 1
        with _disable_current_modes():
            for func, given, made, grad in self.calls:
                args, kwargs = tree_map_only(Address, Address.tensor, given)
                with torch.set_grad_enabled(grad):  # some kernels keep more for the backward pass
                    results = [t for t in tree_leaves(func(*args, **kwargs)) if isinstance(t, torch.Tensor)]
                for address, result in zip(made, results, strict=True):
                    if result.untyped_storage() is not address.storage():
                        address.tensor().copy_(result)


class RandomState:
    """The CPU's generator makes the draws, and the worker gives each trial its own state of that."""

    is_capturing = False

    def clone_state(self):
        return RandomState()

    def get_state(self):
        return torch.get_rng_state()

    def set_state(self, state):
        assert not self.is_capturing, "Offset increment outside graph capture encountered unexpectedly"
        torch.set_rng_state(state)


class Generator:
    def __init__(self):
        self.state = RandomState()

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state


class Stream:
    """It is busy for the first few times that it is asked, so that trials do wait for it."""

    def __init__(self, card):
        self.card, self.asked = card, 0

    def query(self):
        self.synchronize()
        self.asked += 1
        return self.asked % 3 == 0

    def record_event(self):
        return SimpleNamespace(query=self.query)

    def synchronize(self):
        if self.card.fault:
            raise RuntimeError(self.card.fault)


class Card:
    """What `lanes` uses of `torch.cuda`."""

    def __init__(self):
        self.default_generators, self.current, self.fault = [Generator()], None, None
        self.streams = self.captures = self.replays = 0
        self.recording, self.graph_pool_handle = set(), object  # the pools that the allocator takes to be in a capture
        self.memory = SimpleNamespace(_cuda_endAllocateToPool=self.end_recording, _cuda_releasePool=lambda *_: None)

    def end_recording(self, index, pool):
        if pool not in self.recording:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.recording.remove(pool)

    def Stream(self, index):
        self.streams += 1
        return Stream(self)

    def CUDAGraph(self):
        return Graph(self)

    def mem_get_info(self):
        return 1, 1

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before


def install(monkeypatch):
    """From now on a worker's trials get lanes on this card."""
    monkeypatch.setattr(lanes, "cuda", card := Card())
    monkeypatch.setattr("ablate.execution.workers.worker.new_lane", lambda device: lanes.CudaLane(0))
    return card
