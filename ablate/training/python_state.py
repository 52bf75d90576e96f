"""What a user's model, loss or optimiser changes besides its `state_dict`: a step counter, a list, a plain tensor.

A checkpoint holds the plain values that layers have as attributes. After any other change it cannot be resumed.
"""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ablate.models.family import Architecture
from ablate.training.python_dependence import ATOMS, GLOBAL_GENERATORS, parts_of
from ablate.usercode.fingerprint import CodeWalk
from ablate.usercode.owners import is_users_module, package_of
from ablate.usercode.plugins import loaded_sources

PLAIN = (bool, int, float, str, type(None))  # which `weights_only=True` loads, also in lists, tuples and dicts
NOT_STATE = {"training", "_compiled_call_impl", "_is_full_backward_hook", "_buffers", "_parameters", "_modules"}
ELSEWHERE = ("", "")  # stands for all that is no attribute of a layer


class PythonState:
    """Make it before the first step."""

    def __init__(self, net: nn.Module, others: Mapping[str, Any] | None = None) -> None:
        """`others` are the functions and objects that train it, by names that no layer has."""
        self._net, self._others = net, others or {}
        self._functions = [each for each in self._others.values() if isinstance(each, FunctionType | partial)]
        owners = [[type(owner), _attributes(owner)] for owner in self._owners().values()]  # also their hooks
        held = tree_leaves([owners, self._functions])
        roots = dict.fromkeys(each for each in held if isinstance(each, type | FunctionType | partial))
        reach = CodeWalk(list(roots), loaded_sources())
        self._names, self._scopes = reach.names, reach.scopes
        self._at_first = self._digests()

    def _owners(self) -> dict[str, Any]:
        owners: dict[str, Any] = dict(self._net.named_modules())
        for name, other in self._others.items():
            owners |= dict(other.named_modules(prefix=name)) if isinstance(other, nn.Module) else {name: other}
        return owners

    def _slots(self) -> dict[tuple[str, str], Any]:
        """By layer and attribute. Our own layers keep only caches."""
        slots: dict[tuple[str, str], Any] = {}
        for path, owner in self._owners().items():
            if package_of(type(owner).__module__) != "ablate":
                held = _attributes(owner) | getattr(owner, "_buffers", {})
                slots |= {(path, name): value for name, value in held.items() if name not in NOT_STATE}
        layers = [(path, type(layer)) for path, layer in self._net.named_modules()]
        trained = [parameter.requires_grad for parameter in self._net.parameters()]
        variables = [scope.get(name) for scope, name in self._scopes]
        return slots | {ELSEWHERE: [layers, trained, variables, self._functions]}

    def _digests(self) -> dict[tuple[str, str], str]:
        registered = self._registered()
        optimizers = [each for each in self._others.values() if isinstance(each, torch.optim.Optimizer)]
        in_state_dict = [part for each in optimizers for part in (each.state, each.param_groups, each.defaults)]
        apart = {id(each): each for each in (*GLOBAL_GENERATORS, *self._net.modules(), *in_state_dict)}
        return {
            slot: hashlib.sha256(repr(list(self._contents(value, registered, apart))).encode()).hexdigest()
            for slot, value in self._slots().items()
        }

    def _registered(self) -> set[int]:
        return {_memory(tensor) for tensor in self._net.state_dict().values() if isinstance(tensor, Tensor)}

    def _contents(self, value: Any, registered: set[int], apart: dict[int, Any]) -> Iterator[Any]:
        pending, seen = [value], {}
        while pending:
            value = pending.pop()
            if isinstance(value, Tensor):
                yield "registered" if _memory(value) in registered else (value.shape, _hashed(value))
            elif isinstance(value, ATOMS):
                yield value
            elif id(value) not in seen and id(value) not in apart and not _is_a_librarys(value):
                seen[id(value)] = value
                parts = parts_of(value, "", self._names)
                yield [name for name, _ in parts]
                pending += [part for _, part in parts]

    def saved(self) -> list[Any] | None:
        """Each attribute that has changed, on the host. None if that would not bring the model back."""
        slots, now, registered = self._slots(), self._digests(), self._registered()
        changed = [slot for slot in {**self._at_first, **now} if self._at_first.get(slot) != now.get(slot)]
        if ELSEWHERE in changed or any(slot not in slots for slot in changed):
            return None
        shared = [part for slot in changed for part in _mutable_parts(slots[slot])]
        if len(set(shared)) < len(shared) or registered.intersection(shared):  # they would come back as copies
            return None
        if not all(isinstance(slots[slot], torch.Generator) or _is_plain(slots[slot]) for slot in changed):
            return None
        return [(*slot, *_packed(slots[slot])) for slot in changed]

    def restore(self, saved: list[Any]) -> None:
        for path, name, value, devices, is_generator in saved:
            leaves, structure = tree_flatten(value)
            if is_generator:
                value = torch.Generator(self._device(devices[0])).set_state(value)
            else:
                moved = (leaf.to(self._device(on)) if on else leaf for leaf, on in zip(leaves, devices, strict=True))
                value = tree_unflatten(moved, structure)
            setattr(self._owners()[path], name, value)

    def _device(self, kind: str) -> torch.device:
        return torch.device("cpu") if kind == "cpu" else next(self._net.parameters()).device


def keeps_python_state(architecture: Architecture) -> bool:
    """Judged by one pass of a new network, for a checkpoint that does not say."""
    with torch.random.fork_rng(devices=[]):
        state = PythonState(net := architecture.build())
        net.train()(torch.randn(2, architecture.shape.channels, *architecture.shape.image_size))
        return state.saved() != []


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def _is_a_librarys(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return not is_users_module(value.__name__)
    return isinstance(value, type | FunctionType) and not is_users_module(value.__module__)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else id(tensor)


def _hashed(tensor: Tensor) -> str:
    values = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(values.view(torch.uint8).numpy().tobytes()).hexdigest()


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in PLAIN or (type(value) is Tensor and not (value.is_leaf and value.requires_grad))


def _mutable_parts(value: Any) -> Iterator[int]:
    if isinstance(value, Tensor):
        yield _memory(value)
    elif isinstance(value, list | dict | torch.Generator):
        yield id(value)
    if isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _mutable_parts(part)


def _packed(value: Any) -> tuple[Any, list[str | None], bool]:
    """The value, the kind of device of each tensor in it, and whether it stands for a generator."""
    if isinstance(value, torch.Generator):
        return value.get_state(), [value.device.type], True
    leaves, structure = tree_flatten(value)
    on_host = [leaf.detach().cpu() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    devices = [leaf.device.type if isinstance(leaf, Tensor) else None for leaf in leaves]
    return tree_unflatten(on_host, structure), devices, False
