"""Whose code a module is: the user's, or a library's."""

import importlib.util
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import PurePath
from typing import Any

STACK = ("torch", "torchvision", "timm", "triton", "numpy")  # a run outlives their upgrades, if its signatures hold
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
