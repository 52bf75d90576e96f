"""Whose code a module is: the user's, or a library's."""

import importlib.util
import re
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

STACK = ("torch", "torchvision", "timm", "triton", "numpy")  # a run outlives their upgrades, if its signatures hold
LAYERS = re.compile(r"torch$|torch\.nn|(timm|torchvision|ablate)\.(layers|models|ops)")  # modules that build networks
PLUGIN_PREFIX = "ablate_plugin_"
_distributions = cache(metadata.packages_distributions)


def package_of(module: str | None) -> str:
    return (module or "builtins").partition(".")[0]


@cache
def published_version(package: str) -> str | None:
    """Of a library that came from an index. What was installed from a folder, a wheel or Git is the user's own."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
        if spec and re.search(r"-packages[/\\]", f"{spec.origin} {spec.submodule_search_locations}"):
            found = [metadata.distribution(name) for name in _distributions().get(package, ())]
            return next((each.version for each in found if not each.read_text("direct_url.json")), None)
    return None


def is_stack(module: str | None) -> bool:
    return (package := package_of(module)) in (*STACK, "ablate") or package in sys.stdlib_module_names


def is_users_module(module: str | None) -> bool:
    return not is_stack(module) and not published_version(package_of(module))


def module_name(scope: Mapping[str, Any]) -> str:
    """A plugin's own name holds a hash of its text, so it goes by its file's."""
    name = scope.get("__name__", "")
    return PurePath(scope["__file__"]).stem if name.startswith(PLUGIN_PREFIX) else name


def scopes_of(files: Collection[str]) -> list[dict[str, Any]]:
    """The variables of the modules that were loaded from these files."""
    scopes = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return sorted((each for each in scopes if each.get("__file__") in files), key=module_name) if files else []


def replacements(files: Collection[str]) -> list[tuple[str, Any]]:
    """The functions and classes of these files that stand in a library's module or class, which any model may use."""
    own = {scope["__name__"] for scope in scopes_of(files)}

    def is_own(value: Any) -> bool:
        if type(value) is FunctionType:
            return value.__code__.co_filename in files
        return issubclass(type(value), type) and value.__module__ in own

    modules = [module for name, module in list(sys.modules.items()) if own and module and LAYERS.match(name)]
    members = [member for module in modules for member in list(vars(module).items())]
    classes = {value for _, value in members if issubclass(type(value), type) and not is_own(value)}
    members += [(f"{kind.__name__}.{name}", value) for kind in classes for name, value in vars(kind).items()]
    return sorted(((name, value) for name, value in members if is_own(value)), key=lambda member: member[0])
