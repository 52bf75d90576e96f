"""Users' files and modules that register blocks and shifts."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ablate.errors import InputError
from ablate.registry import BLOCKS, SHIFTS, Entry, Registry


@dataclass(frozen=True)
class Plugin:
    """A plugin with its code, so that it can travel to a machine that lacks the file."""

    path: str
    code: bytes
    module: str | None = None  # set for an installed module, which is imported by name

    @property
    def name(self) -> str:
        return self.module or Path(self.path).name

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.code.replace(b"\r\n", b"\n")).hexdigest()


_executed: dict[Plugin, list[tuple[Registry, str]]] = {}


def find_plugin(name: str, folder: Path) -> Plugin:
    path = folder / Path(name.replace("\\", "/")).expanduser()
    for file in (path, Path(f"{path}.py")):
        if file.is_file():
            return Plugin(str(file.resolve()), file.read_bytes())
    try:
        module = None if name.endswith(".py") else importlib.util.find_spec(name)
    except (ImportError, ValueError):
        module = None
    if module is None or module.origin is None or not module.has_location:
        raise InputError(f"there is no file {path}, and no installed module {name!r}")
    return Plugin(module.origin, Path(module.origin).read_bytes(), name)


def load_plugins(plugins: Sequence[Plugin]) -> None:
    """Run each plugin once. An earlier study's files are forgotten, so a notebook can edit one and run again."""
    for stale in [plugin for plugin in _executed if plugin not in plugins and plugins]:
        for registry, name in _executed.pop(stale):
            registry.pop(name, None)
    for plugin in plugins:
        try:
            if plugin.module:
                importlib.import_module(plugin.module)
            elif plugin not in _executed and not _imported_by_user(plugin):
                _execute(plugin)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin.path]
            where = f"{plugin.name}, line {frames[-1].lineno}" if frames else plugin.name
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(f"{where}: {cause}") from error


def _imported_by_user(plugin: Plugin) -> bool:
    module = sys.modules.get(Path(plugin.path).stem)
    return bool(file := getattr(module, "__file__", None)) and Path(str(file)).resolve() == Path(plugin.path)


def _execute(plugin: Plugin) -> None:
    module = ModuleType(f"ablate_plugin_{plugin.digest[:12]}")
    module.__file__ = plugin.path
    sys.modules[module.__name__] = module
    before = [(registry, set(registry)) for registry in (BLOCKS, SHIFTS)]
    try:
        exec(compile(plugin.code, plugin.path, "exec"), module.__dict__)
    except BaseException:
        for registry, names in before:
            for name in set(registry) - names:
                del registry[name]
        raise
    _executed[plugin] = [(registry, name) for registry, names in before for name in set(registry) - names]


def registered_elsewhere(registry: Registry, plugins: Sequence[Plugin]) -> dict[str, Entry]:
    """What a script or a notebook registered itself. Workers get these pickled, as they cannot import them."""
    from_files = {name for names in _executed.values() for owner, name in names if owner is registry}
    paths = {plugin.path for plugin in plugins}

    def elsewhere(name: str, entry: Entry) -> bool:
        file = getattr(sys.modules.get(getattr(entry.factory, "__module__", "")), "__file__", None)
        return not entry.built_in and name not in from_files and not (file and str(Path(file).resolve()) in paths)

    return {name: entry for name, entry in registry.items() if elsewhere(name, entry)}
