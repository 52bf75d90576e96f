"""A hash of each function, class and constant of the user's that a model can reach.

It follows the loaded objects, so it serves a file, an installed module and a notebook alike.
"""

import ast
import dataclasses
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial, partialmethod, singledispatchmethod
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeGuard

from ablate.usercode.owners import (
    STACK,
    is_stack,
    is_users_module,
    module_name,
    package_of,
    published_version,
    replacements,
    scopes_of,
)
from ablate.usercode.syntax import Usage, canonical, read, source_of, statements_on

Fingerprint = dict[str, str]  # a hash by name
Scope = dict[str, Any]  # a module's variables
# What ablate, timm and torch look for in a layer. Any other member counts if it overrides one, or used code names it.
HOOKS = {
    *("no_weight_decay", "no_weight_decay_keywords", "group_matcher", "get_classifier", "pretrained_cfg"),
    *("default_cfg", "init_weights", "reset_parameters", "lr_factors", "extra_flops"),
}
ONLY_FOR_SHOW = {"__repr__", "__str__", "extra_repr", "__annotate__", "__annotate_func__"}
WRAPPED = ("__func__", "__wrapped__", "func", "fn", "fget", "fset")  # where a decorator keeps its function
READ_ALL = {"vars", "asdict", "astuple", "__dict__", "model_dump"}  # of an object's attributes
OPAQUE = "an object of "
MOST_VALUES = 100_000  # of an array


def changed_names(old: Fingerprint, new: Fingerprint) -> list[str]:
    """A name that comes or goes matters only through what uses it, whose own hash then differs."""
    return [name for name in old if new.get(name, old[name]) != old[name]]


def fingerprint(
    roots: Sequence[Callable[..., Any]], sources: Mapping[str, bytes], given: Collection[str] = ()
) -> Fingerprint:
    """`sources` has the text of files, by path, as they were loaded. `given` are the roots' arguments that we pass."""
    return _hashed(CodeWalk(roots, sources, given, replacements(sources)).texts)


def training_fingerprint(called: Any, scope: Scope, name: str, sources: Mapping[str, bytes]) -> Fingerprint:
    """Of a loss, an augmentation or an optimiser, which may be an object that the variable `name` of `scope` holds."""
    return _hashed(CodeWalk([called], sources, (), replacements(sources), (scope, name)).texts)


def _hashed(texts: Mapping[str, set[str]]) -> Fingerprint:
    return {name: hashlib.sha256(ascii(sorted(texts[name])).encode()).hexdigest()[:12] for name in sorted(texts)}


class CodeWalk:
    """Follows the user's code from `roots`. `texts` describes, by name, all that it comes to."""

    def __init__(
        self,
        roots: Sequence[Callable[..., Any]],
        sources: Mapping[str, bytes],
        given: Collection[str] = (),
        replaced: Sequence[tuple[str, Any]] = (),
        variable: tuple[Scope, str] | None = None,
    ) -> None:
        # A model's tensors show in its signature. A loss has none, so the statements that make its tensors count.
        self._lacks_signature = variable is not None
        self._sources, self._given, self._usage = sources, given, Usage()
        self._files = scopes_of(sources)
        self._entry_points = [inspect.unwrap(root.__init__ if isinstance(root, type) else root) for root in roots]  # type: ignore[misc]
        self._finds_any_name = False
        known = None
        while known != (len(self._usage), self._finds_any_name):  # each pass may find that more members are used
            known = len(self._usage), self._finds_any_name
            self.texts: dict[str, set[str]] = defaultdict(set)
            self.scopes: list[tuple[Scope, str]] = []  # each global that is used, and where it lies
            self._variables: dict[str, Any] = {}
            self._seen: dict[int, Any] = {}
            self._open: list[int] = []
            self.texts["which function or class is called"].add(str([self._value(root, "") for root in roots]))
            self.texts["what is replaced in a library"] = {name + self._value(new, name) for name, new in replaced}
            for scope in self._files:
                self._set_up(module_name(scope), scope)
            if variable:
                self._follow([ast.Name(variable[1])], variable[0])

    @property
    def names(self) -> set[str]:
        """Of all variables and attributes that the code uses."""
        return self._usage.mentioned | {"forward", "backward", "train"}

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value  # kept, so that its id is not used again
        return is_new

    def _variable(
        self, owner: str, name: str, value: Any, scope: Scope | None = None, within: str | None = None
    ) -> None:
        key = f"{owner}.{name}"
        if key in self._variables and self._variables[key] is value:
            return
        self._variables[key] = value
        text = self._held(name, value, key)
        if scope and (OPAQUE in text or text == "state"):  # its statements say how it starts
            homes = [home for home in self._files if name in home and home[name] is value]  # it may be imported
            for home in {id(home): home for home in (scope, *homes) if home.get("__file__")}.values():
                statements = statements_on(name, source_of(home["__file__"], self._sources), within)
                self._follow(
                    [each for each in statements if isinstance(each, ast.Assign | ast.AnnAssign | ast.FunctionDef)],
                    home,
                )
                text += "".join(map(canonical, statements))
        self.texts[key].add(text)

    def _follow(self, code: Sequence[ast.AST], scope: Scope) -> None:
        """The variables that it reads."""
        for node in (node for part in code for node in ast.walk(part)):
            if isinstance(node, ast.Attribute):
                self._usage.mentioned.add(node.attr)
            elif isinstance(node, ast.Name) and node.id in scope and not node.id.startswith("__"):
                self._variable(module_name(scope), node.id, scope[node.id], scope)

    def _held(self, name: str, value: Any, key: str, may_be_rebound: bool = True) -> str:
        """State is told from a constant by what the code does with its name, since its value depends on the process."""
        is_mutated = name in self._usage.mutated and not isinstance(value, str | int | float | tuple | None)
        is_state = is_mutated or (may_be_rebound and name in self._usage.rebound)
        entries = value if isinstance(value, dict) and all(isinstance(each, str) for each in value) else {}
        if is_state and not callable(value) and not isinstance(value, ModuleType):
            entries, text = {n: part for n, part in entries.items() if isinstance(part, type | FunctionType)}, "state"
        elif entries and (name not in self._usage.whole or all(map(callable, entries.values()))):
            text = "table"  # which is only looked into, and so can gain an entry
        else:
            return self._value(value, key)
        for entry, part in entries.items():
            self.texts[f"{key}[{entry!r}]"].add(held := self._value(part, f"{key}[{entry!r}]"))
            text = OPAQUE if OPAQUE in held else text
        return text

    def _value(self, value: Any, key: str) -> str:
        if isinstance(value, Enum | tuple) and _is_users_class(type(value)):
            self._class(type(value))  # for its methods
        if isinstance(value, Enum):
            return f"{value.name}={self._value(value.value, key)}"
        if isinstance(value, str | os.PathLike):
            return _without_machine(str(value))
        if isinstance(value, float):
            return f"{value:.12g}"
        if isinstance(value, int | complex | bytes | range | slice | None) or type(value).__name__ == "dtype":
            return ascii(value)
        if id(value) in self._open:
            return "itself"
        self._open.append(id(value))
        try:
            return self._composite(value, key)
        finally:
            self._open.pop()

    def _composite(self, value: Any, key: str) -> str:
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType) and is_users_module(value.__globals__.get("__name__", "__main__")):
            return self._function(value)
        if isinstance(value, Mapping):
            return str([(self._value(name, key), self._value(part, key)) for name, part in value.items()])
        if isinstance(value, list | tuple | set | frozenset):
            parts = [self._value(part, f"{key}[{at}]") for at, part in enumerate(value)]
            return str(sorted(parts) if isinstance(value, set | frozenset) else parts)
        if isinstance(value, partial | partialmethod):
            return self._value([value.func, value.args, value.keywords], key)
        if isinstance(value, MethodType):
            return self._value([value.__func__, value.__self__], key)
        if isinstance(value, BuiltinMethodType) and _is_users_class(value.__self__):
            # As for any other method: an autograd function's `apply` is compiled code only in some versions of torch.
            return str([value.__name__, self._class(value.__self__)])
        kind = type(value)
        if is_users_module(kind.__module__) or isinstance(value, SimpleNamespace | Namespace):
            slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
            self._members(
                key, slots | getattr(value, "__dict__", {}), everything=bool(READ_ALL & self._usage.mentioned)
            )
            return self._class(kind) + self._layer(value, key)
        if hasattr(kind, "tolist") and hasattr(kind, "reshape") and not getattr(value, "is_sparse", False):
            values = value.reshape(-1)[:MOST_VALUES].tolist()
            return str([tuple(value.shape), [f"{each:.5g}" if isinstance(each, float) else each for each in values]])
        if layer := self._layer(value, key):
            return self._class(kind) + layer
        inner = [self._value(part, key) for name in WRAPPED if (part := _attribute(value, name)) is not None]
        inner += [self._value(overload, key) for overload in _overloads(value)]
        if inspect.isroutine(value) and hasattr(value, "__name__"):
            return self._library(getattr(value, "__module__", None), value.__name__) + "".join(inner)
        return "".join(inner) or OPAQUE + self._library(kind.__module__, "")

    def _layer(self, value: Any, key: str) -> str:
        """The settings of an `nn.Module` that was made outside the model."""
        attributes = getattr(value, "__dict__", {})
        if "_modules" not in attributes:
            return ""
        settings = {name: part for name, part in attributes.items() if name[0] != "_" and name != "training"}
        text = self._value(settings | attributes["_modules"], key)
        tensors = [*attributes["_buffers"].values(), *attributes["_parameters"].values()]
        return text + OPAQUE if self._lacks_signature and any(each is not None for each in tensors) else text

    def _library(self, module: str | None, name: str) -> str:
        package = package_of(module)
        if not is_stack(package) and (version := published_version(package)):
            self.texts[f"the version of {package}"].add(version)
        return name

    def _members(
        self, owner: str, members: Mapping[str, Any], scope: Scope | None = None, everything: bool = False
    ) -> None:
        for name, value in list(members.items()):
            if not name.startswith("__") and (everything or self._finds_any_name or name in self._usage.mentioned):
                self._variable(owner, name, value, scope)

    def _module(self, module: ModuleType) -> str:
        if not is_users_module(module.__name__):
            return self._library(module.__name__, module.__name__)
        if self._is_new(module):
            self._members(module_name(vars(module)), vars(module), vars(module))
        return module_name(vars(module))

    def _class(self, kind: type) -> str:
        if not is_users_module(kind.__module__):
            return self._library(kind.__module__, kind.__name__)
        scope = getattr(inspect.getmodule(kind), "__dict__", {"__name__": kind.__module__})
        key = f"{module_name(scope)}.{kind.__qualname__}"
        if self._is_new(kind):
            inherited = {name for base in kind.__mro__ if not is_users_module(base.__module__) for name in vars(base)}
            self._usage.inherited |= inherited  # also for its mixins
            used = []
            for name, member in list(vars(kind).items()):
                function = getattr(member, "__func__", member)
                if name.startswith("_") and not isinstance(function, FunctionType):
                    is_used = name in self._usage.mentioned and not name.startswith("__")
                else:
                    is_used = name.startswith("__") or name in self._usage.inherited | HOOKS | self._usage.mentioned
                if is_used and name not in ONLY_FOR_SHOW and not _is_generated(kind, function):
                    self._variable(key, name, member, scope, kind.__name__)
                    if name not in self._usage.rebound:  # or it may only be there once the model has run
                        used.append(name)
            self._members(key, {n: m for n, m in vars(kind).items() if n not in ONLY_FOR_SHOW and n[0] != "_"})
            for each in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
                self._variable(key, f"{each.name}'s default", [each.default, each.default_factory])
            self._members(key, getattr(kind, "_field_defaults", {}))
            if issubclass(kind, Enum):  # whose members are also looked up, or gone through
                self._members(key, kind.__members__, everything=True)
            self._members(key, {n: each.default for n, each in vars(kind).get("__pydantic_fields__", {}).items()})
            self.texts[key].add(str([list(map(self._class, kind.__bases__)), sorted(used)]))
        return key

    def _function(self, function: FunctionType) -> str:
        code, scope = function.__code__, function.__globals__
        owner, is_named = module_name(scope), "<" not in code.co_qualname
        key = f"{owner}.{code.co_qualname}"
        if is_named and not self._is_new(function):
            return key
        reading = read(code, source_of(code.co_filename, self._sources))
        self._usage.add(reading.usage)
        for name in sorted(reading.globals & scope.keys()):
            if not name.startswith("__"):
                self.scopes.append((scope, name))
                self._variable(owner, name, scope[name], scope)
        self._dynamic_lookups(reading.globals, reading.searched, scope)
        self._imports(reading.imports, scope)
        self._set_up(owner, scope)
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # still empty
                cells[name] = self._held(name, cell.cell_contents, f"{key}.{name}")
        self._members(key, vars(function))
        if OPAQUE in str(parameters := self._parameters(function, key, reading.locals)):
            parameters.append(canonical(reading.defaults))
            self._follow(reading.defaults, scope)
        text = str([reading.text, parameters, cells])
        if not is_named:
            return text
        self.texts[key].add(text)
        return key

    def _parameters(self, function: FunctionType, key: str, used: set[str]) -> list[Any]:
        """Without any last ones that have a default and are never read."""
        parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        while parameters and parameters[-1].name not in used and parameters[-1].default is not inspect.Parameter.empty:
            parameters.pop()
        given = self._given if function in self._entry_points else ()
        defaults = (self._held(p.name, p.default, f"{key}.{p.name}", False) for p in parameters if p.name not in given)
        return [[(each.name, each.kind.name) for each in parameters], list(defaults)]

    def _dynamic_lookups(self, names: set[str], searched: list[str], scope: Scope) -> None:
        if names & {"globals", "eval"}:
            defined = {name: value for name, value in scope.items() if isinstance(value, type | FunctionType)}
            self._members(module_name(scope), defined, everything=True)
        for name in searched:
            if name == "sys":  # sys.modules[__name__]
                self._dynamic_lookups({"globals"}, [], scope)
            elif not isinstance(scope.get(name), ModuleType) or is_users_module(scope[name].__name__):
                self._finds_any_name = True

    def _imports(self, imports: list[tuple[str, int, tuple[str, ...]]], scope: Scope) -> None:
        """Those inside a function. One that fails, or a library's, is left for the function itself to try."""
        for name, level, taken in imports:
            with suppress(Exception):
                full = importlib.util.resolve_name("." * level + name, scope.get("__package__"))
                if is_users_module(full):
                    self._module(__import__(full, fromlist=taken))
                    self._module(importlib.import_module(full))
                else:
                    self._library(full, "")

    def _set_up(self, owner: str, scope: Scope) -> None:
        """What a file does to torch or timm as it is imported, such as replacing a layer's method."""
        if owner == "__main__" or not scope.get("__file__") or not self._is_new(scope):
            return
        source = source_of(scope["__file__"], self._sources)
        statements = [
            statement
            for name, value in sorted(scope.items())
            if isinstance(value, ModuleType | type)
            if package_of(value.__name__ if isinstance(value, ModuleType) else value.__module__) in STACK
            for statement in statements_on(name, source)
            if name not in (getattr(target, "id", "") for target in getattr(statement, "targets", ()))
        ]
        self.texts[f"what {owner} sets in torch or timm"].add(canonical(statements))
        self._follow(statements, scope)


def _attribute(value: Any, name: str) -> Any:
    """Some objects make up any attribute that is asked for."""
    return getattr(value, name) if inspect.getattr_static(value, name, None) is not None else None


def _is_users_class(value: Any) -> TypeGuard[type]:
    return isinstance(value, type) and is_users_module(value.__module__)


def _overloads(value: Any) -> list[tuple[type, Any]]:
    """Those that the user has registered with a `singledispatch` function, each with its type."""
    dispatcher = value.dispatcher if isinstance(value, singledispatchmethod) else value
    registry = _attribute(dispatcher, "registry") if _attribute(dispatcher, "dispatch") else None
    overloads = registry.items() if isinstance(registry, Mapping) else ()
    return [(kind, each) for kind, each in overloads if is_users_module(getattr(each, "__module__", None))]


def _is_generated(kind: type, function: Any) -> bool:
    """As the methods of a dataclass or a named tuple are, differently in each Python."""
    if not isinstance(function, FunctionType):
        return False
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, tuple | Enum)
    is_ours = is_users_module(function.__globals__.get("__name__")) and function.__code__.co_filename != "<string>"
    return is_record and not is_ours


def _without_machine(text: str) -> str:
    if re.fullmatch(r"cpu|mps|cuda(:\d+)?", text):
        return "a device"
    path = PurePath(text)
    if path.is_absolute():
        return f"the file {path.name}" if path.suffix else "a folder"
    return ascii(text)
