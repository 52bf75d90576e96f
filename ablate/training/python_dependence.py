"""Finding the models that a graph would freeze: those whose step depends on Python.

Nothing fails when such a model is replayed. It just trains as another model would. So any doubt counts against it.
"""

import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import PurePath
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ablate.errors import MODEL_LIBRARY, is_users, users_line
from ablate.memory import without_garbage_collection

Result = TypeVar("Result")
WATCHED_STEPS = 2
ATOMS = (str, bytes, int, float, complex, type(None), torch.dtype, torch.device)
# Code that uses one of these names may get a value which leaves no trace in any state.
UNTRACEABLE = {
    **dict.fromkeys(["time", "time_ns", "perf_counter", "monotonic", "now"], "reads the clock"),
    **dict.fromkeys(["Random", "SystemRandom", "RandomState", "default_rng", "urandom"], "makes a random generator"),
    **dict.fromkeys(["manual_seed", "Generator"], "seeds a random generator"),
    **dict.fromkeys(["tolist", "numpy"], "reads a tensor's values"),
}
GLOBAL_GENERATORS = random._inst, np.random.mtrand._rand  # seeded for each epoch
aten = torch.ops.aten


@cache
def _is_the_models(file: str) -> bool:
    """Whether a source file is the user's or a model library's."""
    return is_users(file) or bool(MODEL_LIBRARY.search(file))


class _Operations(TorchDispatchMode):
    """Notes each operation with its Python arguments, and the first that needs the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type
        self.calls: list[tuple[Any, ...]] = []
        self.reason: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **kwargs or {}), tree_leaves((args, kwargs))
        if func.namespace != "profiler":
            self.calls.append((func, *map(self._described, given)))
        if not self.reason and (fault := self._fault(func, args, result)):
            place = users_line(quoted=False)
            self.reason = f"the step {fault}{place}"
        return result

    @staticmethod
    def _described(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape
        return repr(value) if isinstance(value, ATOMS) else type(value)

    def _fault(self, func: Any, args: Any, result: Any) -> str | None:
        if torch.Tag.data_dependent_output in func.tags:
            return "reads a tensor's values"
        if torch.Tag.dynamic_output_shape in func.tags and (
            func is not aten.index.Tensor or any(index is not None and index.dtype == torch.bool for index in args[1])
        ):
            return "has a shape that depends on a tensor's values"
        if func is aten.lift_fresh.default and (result.ndim or not result.is_cpu):
            return "makes a tensor from Python's values"
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor) and each.numel()]
        if func.overloadpacket in (aten._to_copy, aten.copy_):
            is_on_host = any(self._is_elsewhere(each) for each in (*made, *args) if isinstance(each, Tensor))
        else:  # attention also returns its random state on the host
            is_on_host = bool(made) and not func.is_view and all(map(self._is_elsewhere, made))
        return "computes on the CPU" if is_on_host else None

    def _is_elsewhere(self, tensor: Tensor) -> bool:
        return tensor.device.type != self._device_type


class StepTracer:
    """Watches eager steps after the first, which may fill caches. `reason` is why the model must not be captured."""

    def __init__(self, called: Any, device: torch.device) -> None:
        """`called` is the network, or a list of it and whatever else of others' code the step calls."""
        self._called, self._device = called, device
        self._globals: dict[CodeType, dict[str, Any]] = {}  # of the model's functions that have run
        self._calls: list[tuple[Any, ...]] | None = None
        self._state: list[tuple[str, Any]] | None = None
        self.reason: str | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """All that the model can reach on its device, registered or not."""
        found = (value for _, value in self._state or () if isinstance(value, Tensor))
        return [tensor for tensor in found if tensor.device.type == self._device.type]

    def watch(self, step: Callable[[], Result]) -> Result:
        generators, tracer = _generator_states(), sys.gettrace()
        with (
            torch.autograd.set_multithreading_enabled(False),  # so that the trace also sees the backward pass
            without_garbage_collection(),  # and none of other libraries' finalisers
            _Operations(self._device) as operations,
        ):
            sys.settrace(self._note)
            try:
                result = step()
            finally:
                sys.settrace(tracer)
        self.reason = operations.reason or self._draw_since(generators) or self._untraceable() or self.change()
        if not self.reason and self._calls not in (None, operations.calls):
            self.reason = "the step's operations differ from one step to the next"
        self._calls = operations.calls
        self.remember()
        return result

    def remember(self) -> None:
        self._state = list(self._reachable())

    def change(self) -> str | None:
        """Of anything that the model can reach, since it was last watched or remembered."""
        for (name, then), (_, now) in zip(self._state or (), self._reachable(), strict=False):
            if then is not now and (isinstance(then, Tensor) or isinstance(now, Tensor) or repr(then) != repr(now)):
                return f"the step changes `{name}` as it runs"
        return None

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        if _is_the_models(frame.f_code.co_filename):
            self._globals[frame.f_code] = frame.f_globals

    def _draw_since(self, states: dict[str, Any]) -> str | None:
        drawn = (name for name, state in _generator_states().items() if state != states[name])
        return next((f"the step draws from {name}" for name in drawn), None)

    def _untraceable(self) -> str | None:
        uses = ((code, UNTRACEABLE[name]) for code in self._globals for name in code.co_names if name in UNTRACEABLE)
        return next((f"`{code.co_qualname}` in {PurePath(code.co_filename).name} {does}" for code, does in uses), None)

    def _reachable(self) -> Iterator[tuple[str, Any]]:
        """Each plain value, tensor and container's size, under the name of the attribute or variable that has it."""
        names = {name for code in self._globals for name in code.co_names} | {"forward", "backward", "train"}
        pending: list[tuple[str, Any]] = [("self", self._called)]
        pending += [(n, scope[n]) for code, scope in self._globals.items() for n in code.co_names if n in scope]
        # With the objects, so that no id is reused. The global generators are watched apart.
        seen: dict[int, Any] = {id(each): each for each in GLOBAL_GENERATORS}
        while pending:
            name, value = pending.pop()
            if isinstance(value, ATOMS):
                yield name, value
            elif isinstance(value, Tensor):
                # Setting `.data` moves it with no operation. A kernel takes a number from the host by value.
                edits = None if value.device.type == self._device.type or value.is_inference() else value._version
                yield name, value
                yield name, (value.data_ptr() if value.layout == torch.strided else 0, value.requires_grad, edits)
                if id(value) not in seen:
                    seen[id(value)] = value
                    pending += vars(value).items()
            elif id(value) not in seen:
                seen[id(value)] = value
                parts = parts_of(value, name, names)
                yield name, len(parts)
                pending += parts


def _generator_states() -> dict[str, Any]:
    numpy = np.random.get_state()
    return {"Python's `random`": random.getstate(), "NumPy's `random`": (numpy[1].tobytes(), *numpy[2:])}  # type: ignore[index]


def parts_of(value: Any, name: str, used: set[str]) -> list[tuple[str, Any]]:
    """What an object holds. Of a class, a module or a function, only the attributes whose names are `used`."""
    if isinstance(value, dict):
        return [(key if isinstance(key, str) else name, part) for key, part in value.items()]
    parts: Any
    if isinstance(value, type | ModuleType | FunctionType):
        attributes = {key: part for key, part in list(vars(value).items()) if key in used}
        parts = [attributes, getattr(value, "__bases__", None)]
        if isinstance(value, FunctionType):
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            parts += [cells, value.__defaults__, value.__kwdefaults__]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        parts = value
    elif isinstance(value, MethodType):
        parts = value.__self__, value.__func__
    elif isinstance(value, GeneratorType):
        parts = (frame.f_lasti, frame.f_locals) if (frame := value.gi_frame) else ()
    elif hasattr(type(value), "cache_info"):  # `functools.lru_cache`, which may free what a graph reads
        parts = gc.get_referents(value)
    elif isinstance(value, random.SystemRandom):  # it has no state, and never repeats
        parts = [value.random()]
    elif isinstance(value, torch.Generator):  # a graph knows only the trial's own
        parts = [value.get_state().numpy().tobytes()]
    else:
        try:  # as pickle would, which also shows what a counter or a generator keeps in C
            parts = type(value), value.cell_contents if isinstance(value, CellType) else value.__reduce_ex__(4)[1:3]
        except Exception:
            parts = type(value), getattr(value, "__dict__", None)
    return [(name, part) for part in parts]
