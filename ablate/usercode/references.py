"""A reference, `file.py:name` or `package.module:name`: finding the code that it names, and reading what that takes."""

import inspect
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from ablate.errors import InputError
from ablate.registry import REFERENCES, Entry
from ablate.usercode.helpers import find_helpers, imports_in
from ablate.usercode.plugins import PROGRAM, Plugin, find_module, register_reference

GIVEN = ("num_classes", "in_chans", "img_size")  # timm's names for what follows from the data


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r".+:[\w.]+", value))


def checked_reference(reference: str) -> str:
    if not is_reference(reference := reference.strip()):
        raise ValueError(f"expected file.py:name or package.module:name, not {reference!r}")
    return reference


def callable_named(reference: str) -> Callable[..., Any]:
    """Once a study that holds the reference has been loaded, in the driver or in a worker."""
    return cast(Callable[..., Any], REFERENCES[reference].factory)


def reference_to(factory: Callable[..., Any]) -> str:
    """For a class or a function that a study in Python gives in place of its name."""
    if "<" in (name := getattr(factory, "__qualname__", "<")):
        raise InputError(
            f"{factory!r} has no name for a run to record; define it at the top level of a file or notebook"
        )
    return f"{factory.__module__}:{name}"


def registered_reference(factory: Callable[..., Any]) -> str:
    """For any callable, in this process and until the next of its name."""
    origin = factory.__module__, re.sub(r"[<>]", "", getattr(factory, "__qualname__", type(factory).__name__))
    REFERENCES[":".join(origin)] = Entry(factory, "", origin=origin)
    return ":".join(origin)


def register_from_program(references: Iterable[str]) -> None:
    """Those that name a part of the running script or notebook, as it is now. No run holds a copy of these."""
    for reference in references:
        place, _, name = reference.rpartition(":")
        if place != PROGRAM:
            continue
        if not hasattr(sys.modules[PROGRAM], name.partition(".")[0]):
            raise InputError(
                f"{name} belongs to a script or notebook, and is not defined here. "
                "Define it in Python, and go on from there, as with ablate.load_run(RUN).export(DIR)."
            )
        register_reference(reference, sys.modules[PROGRAM])


def find_references(
    references: Iterable[str], folders: Sequence[Path], modules: Mapping[str, str] | None = None
) -> list[Plugin]:
    """The code to load for them. `modules` says under which name a run or an export keeps its copy of each."""
    plugins = []
    for reference in references:
        place = (modules or {}).get(reference, reference.rpartition(":")[0])
        if place == PROGRAM:
            register_from_program([reference])
        elif not place.endswith(".py") and place.partition(".")[0] in sys.stdlib_module_names:
            raise InputError(f"{place} has the name of one of Python's own modules; rename it")
        else:
            found = _find_file(place, folders) if place.endswith(".py") else find_module(place, *folders)
            plugins.append(replace(found, reference=reference))
    return plugins


def _find_file(place: str, folders: Sequence[Path]) -> Plugin:
    """As a module of the package that it lies in, so that its imports work as they do in the user's own programs."""
    paths = [(folder.resolve(), (folder / Path(place.replace("\\", "/")).expanduser()).resolve()) for folder in folders]
    for folder, file in filter(lambda pair: pair[1].is_file(), paths):
        top = next(parent for parent in file.parents if not (parent / "__init__.py").is_file())
        # Without an __init__.py, it may import from the study's folder or from its own.
        roots = [folder, top] if top == file.parent and file.is_relative_to(folder) else [top]
        for root in roots:
            name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
            helpers = {helper.name: helper for helper in find_helpers([name], root)}
            if name in helpers:
                imported = [module for helper in helpers.values() for module in imports_in(helper.code)]
                others = [helper for near in (folder, top) if near != root for helper in find_helpers(imported, near)]
                together = {helper.name: helper for helper in others} | helpers
                return Plugin(str(file), helpers[name].code, name, tuple(together.values()))
        raise InputError(f"{file} cannot be imported under its name; rename it")
    raise InputError(f"there is no file {paths[0][1]}")


@lru_cache(maxsize=256)
def parameters_of(factory: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # compiled code
        return {"args": inspect.Parameter("args", inspect.Parameter.VAR_KEYWORD)}


def default_arguments(reference: str | None) -> dict[str, Any]:
    """Those of a factory's defaults that a study file could hold."""
    defaults, entry = {}, REFERENCES.get(reference or "")
    for name, parameter in parameters_of(entry.factory).items() if entry else ():
        try:
            if name not in GIVEN:
                defaults[name] = json.loads(json.dumps(parameter.default, allow_nan=False))
        except (TypeError, ValueError):
            continue
    return defaults
