"""Loading the user's code: files and modules that register parts of a model, or hold what a setting refers to."""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ablate.errors import InputError, blamed_on, suggest
from ablate.registry import KINDS, REFERENCES, Entry
from ablate.usercode.helpers import Helper, HelperImporter, find_helpers, imports_in
from ablate.usercode.owners import PLUGIN_PREFIX

PROGRAM = "__main__"
Entries = dict[tuple[str, str], Entry]  # by kind and name


def code_digest(code: bytes) -> str:
    return hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()


@dataclass(frozen=True)
class Plugin:
    """A plugin with its code and its helpers', so that it can travel to a machine that lacks the files."""

    path: str
    code: bytes
    module: str | None = None  # set where it is imported by name
    helpers: tuple[Helper, ...] = ()
    reference: str | None = None  # as in `file.py:name`: what it is loaded for

    @property
    def name(self) -> str:
        return self.reference or self.module or Path(self.path).name

    @property
    def installed(self) -> bool:
        return bool(self.module) and not self.helpers

    @property
    def files(self) -> dict[str, bytes]:
        """What a folder must hold for the plugin to be found there, by relative path."""
        return ({} if self.module else {self.name: self.code}) | {h.relative_path: h.code for h in self.helpers}


def find_plugin(name: str, *folders: Path) -> Plugin:
    """A file or a module in one of `folders`, or else an installed module."""
    for folder in folders:
        path = folder / Path(name.replace("\\", "/")).expanduser()
        for file in filter(Path.is_file, (path, Path(f"{path}.py"))):
            file, code = file.resolve(), file.read_bytes()
            return Plugin(str(file), code, helpers=find_helpers(imports_in(code), file.parent))
    return find_module(name, *folders)


def find_module(name: str, *folders: Path) -> Plugin:
    for folder in folders:
        helpers = find_helpers([name], folder) if re.fullmatch(r"[\w -]+(\.[\w -]+)*", name) else ()
        for helper in helpers:
            if helper.name == name and Path(helper.path).is_file():
                return Plugin(helper.path, helper.code, name, helpers)
    try:
        module = None if name.endswith(".py") else importlib.util.find_spec(name)
    except (ImportError, ValueError):
        module = None
    if module is None or module.origin is None or not module.has_location:
        raise InputError(f"there is no file {folders[0] / name}, and no installed module {name!r}")
    return Plugin(module.origin, Path(module.origin).read_bytes(), name)


@dataclass
class _Loaded:
    plugins: tuple[Plugin, ...]
    importer: HelperImporter
    before: Entries
    added: Entries = field(default_factory=dict)


_loaded: _Loaded | None = None


def _entries() -> Entries:
    return {(kind, name): entry for kind, registry in KINDS.items() for name, entry in registry.items()}


def load_plugins(plugins: Sequence[Plugin]) -> None:
    """Run a study's plugins in place of the last study's, so that a notebook can edit one and run again."""
    global _loaded
    for registry in KINDS.values():  # a notebook may have redefined a function that its block calls
        registry.revision += 1
    if (_loaded.plugins if _loaded else ()) == tuple(plugins):
        return
    _unload()
    importer = HelperImporter(helper for plugin in plugins for helper in plugin.helpers)
    importer.install()
    _loaded = loaded = _Loaded((), importer, _entries())
    try:
        for plugin in plugins:
            _run(plugin)
        loaded.plugins = tuple(plugins)
    finally:
        loaded.added = {key: entry for key, entry in _entries().items() if entry is not loaded.before.get(key)}
        if len(loaded.plugins) < len(plugins):
            _unload()


def loaded_sources() -> dict[str, bytes]:
    """By path, the text that was run. The files may have been edited since, or lie on another machine."""
    plugins = [plugin for plugin in (_loaded.plugins if _loaded else ()) if not plugin.installed]
    files: list[Plugin | Helper] = [*(helper for plugin in plugins for helper in plugin.helpers), *plugins]
    return {file.path: file.code for file in files}


def add_plugins(plugins: Sequence[Plugin]) -> None:
    """Beside those that are loaded, less any that has other code under one of the same names."""
    files = {name: code for plugin in plugins for name, code in plugin.files.items()}
    names = {plugin.name for plugin in plugins}
    kept = [
        plugin
        for plugin in (_loaded.plugins if _loaded else ())
        if plugin in plugins
        or (plugin.name not in names and all(files.get(name, code) == code for name, code in plugin.files.items()))
    ]
    load_plugins(list(dict.fromkeys([*kept, *plugins])))


def _unload() -> None:
    global _loaded
    if loaded := _loaded:
        _loaded = None
        loaded.importer.uninstall()
        for (kind, name), entry in loaded.added.items():
            module = sys.modules.get(getattr(entry.factory, "__module__", ""))
            # An installed module is imported only once, so what it registered could not come back.
            if KINDS[kind].get(name) is entry and (kind == REFERENCES.kind or not getattr(module, "__spec__", None)):
                del KINDS[kind][name]
                if (kind, name) in loaded.before:
                    KINDS[kind][name] = loaded.before[kind, name]


def _run(plugin: Plugin) -> None:
    with blamed_on(plugin.name):
        if plugin.module:
            module = importlib.import_module(plugin.module)
        else:
            module = run_file(plugin.path, plugin.code, f"{PLUGIN_PREFIX}{code_digest(plugin.code)[:12]}")
    if plugin.reference:
        register_reference(plugin.reference, module)


def run_file(path: str, code: bytes, name: str) -> ModuleType:
    """As the module `name`, so that the file's own name clashes with no other."""
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = path
    exec(compile(code, path, "exec"), vars(module))
    return module


def callable_in(module: ModuleType, reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    with suppress(AttributeError):
        if callable(found := attrgetter(name)(module)):
            return found
    defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    raise InputError(f"{place} has no class or function {name!r}; {suggest(name, defined)}")


def register_reference(reference: str, module: ModuleType) -> None:
    origin = module.__name__, reference.rpartition(":")[2]
    REFERENCES[reference] = Entry(callable_in(module, reference), "", origin=origin)


def registered_by_the_program() -> Entries:
    """What a script or a notebook registered itself. Workers get these pickled, as they cannot import them."""
    from_plugins = _loaded.added if _loaded else {}
    return {
        (kind, name): entry
        for (kind, name), entry in _entries().items()
        if not entry.built_in and entry is not from_plugins.get((kind, name))
        if kind != REFERENCES.kind or name.startswith(f"{PROGRAM}:")  # any other of a study's comes as a plugin
    }
