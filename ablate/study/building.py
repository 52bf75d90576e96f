"""Loading a study: all of a file's problems at once, or a frozen `Study`."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ablate.errors import InputError, suggest
from ablate.registry import spelt_as
from ablate.study.data import HUB_PREFIX, NAMED_SOURCES, names_a_function
from ablate.study.defaults import with_run_defaults
from ablate.study.designs import design_problems
from ablate.study.factors import Arms, parse_arms, parse_space, values_of
from ablate.study.model import FAMILY_KEYS
from ablate.study.problems import Problems, explain
from ablate.study.reading import ALTERNATIVES, Document, flatten, value_at, with_value
from ablate.study.sections import StudySpec
from ablate.study.space import SELECTORS, Space
from ablate.study.study import REFERENCE_KEYS, Study, absolute_path, all_settings
from ablate.study.values import unless_off
from ablate.usercode.plugins import Plugin, find_plugin, load_plugins
from ablate.usercode.references import find_references, is_reference


def build_study(
    document: Document,
    folder: Path,
    code_folders: Sequence[Path],
    run_defaults: Mapping[str, Any] | None,
    model_problems: Callable[[dict[str, Any], set[str], Problems], Problems],
    kept_factories: Mapping[str, str] | None = None,
) -> Study:
    """`model_problems` gets the sections, the keys that vary and the problems so far: only a family knows its own.

    `kept_factories` is a run's: the module in `code_folders` for each reference.
    """
    problems = list(document.problems)
    _anchor_paths(document, folder, problems)
    content = document.content
    if content.get("search") is not None and content.get("ablation") is not None:
        problems.append(("ablation", "give `search` or `ablation`, not both"))
    elif content.get("ablation") is None and content.get("search") is None:
        content["search"] = {}

    plugins = _load_plugins(document, code_folders)
    space = parse_space(content.get("space"), problems)
    arms = parse_arms(value_at(content, "ablation.arms"), problems)
    _borrow_family(content, space)
    plugins += _load_references(document, plugins, space, arms, code_folders, kept_factories or {})
    content = with_run_defaults(content, run_defaults)
    varied = {factor.key for factor in space.factors}
    for key in ("model.embed_dim", "model.heads", "train.warmup"):
        if {key, other := ALTERNATIVES[key]} <= varied:
            problems.append((f"space.{other}", f"vary {key.partition('.')[2]} or {other.partition('.')[2]}, not both"))
    try:
        spec = StudySpec.model_validate(content)
    except ValidationError as error:
        problems += explain(error, StudySpec)
    else:
        problems += design_problems(spec, space, arms) + _when_problems(spec, space) + _leak_problems(spec)
        problems += _logger_problems(spec)
    problems += model_problems(content, set() if content.get("ablation") is not None else varied, problems)
    if problems:
        raise document.error(problems)
    study = Study(spec, space, arms, plugins, document, folder, run_defaults)
    study.on_each_dataset()  # so that levels which do not go together are refused now
    return study


def _refuse_misspelt_keys(document: Document) -> None:
    """Before the user's code runs, as it loads torch. Any other problem may depend on what that code registers."""
    content, problems = document.content, Problems()
    parse_space(content.get("space"), problems)
    parse_arms(value_at(content, "ablation.arms"), problems)
    # One that is like no key of ours may be a plugin's option.
    problems = [(key, why) for key, why in problems if "did you mean" in why and ".options." not in key]
    try:
        StudySpec.model_validate(content)
    except ValidationError as error:
        problems += explain(error, StudySpec)
    if misspelt := [(key, why) for key, why in problems if why.startswith("unknown key")]:
        raise document.error(document.problems + misspelt)


def _load_plugins(document: Document, folders: Sequence[Path]) -> tuple[Plugin, ...]:
    try:
        names = StudySpec(plugins=document.content.get("plugins", ())).plugins
    except ValidationError:
        return ()  # reported with the rest of the file
    if names:
        _refuse_misspelt_keys(document)
    try:
        plugins = tuple(dict.fromkeys(find_plugin(name, *folders) for name in names))
        if len({plugin.name for plugin in plugins}) < len(plugins):
            raise InputError("two plugin files have the same name")
        load_plugins(plugins)
    except InputError as error:
        raise document.error([("plugins", str(error))]) from error
    return plugins


def _borrow_family(content: dict[str, Any], space: Space) -> None:
    """`model` may give `args` or `pretrained` alone, for models that only the space names. It then means the first."""
    model = content.get("model")
    if isinstance(model, dict) and not model.keys() & FAMILY_KEYS.keys() and model.keys() & {"args", "pretrained"}:
        named = ({key.removeprefix("model."): v} for key in SELECTORS for _, v in values_of(key, {}, space, {}))
        content["model"] = next(named, {}) | model


def _load_references(
    document: Document,
    plugins: tuple[Plugin, ...],
    space: Space,
    arms: Arms,
    folders: Sequence[Path],
    kept: Mapping[str, str],
) -> tuple[Plugin, ...]:
    values = (pair for key in REFERENCE_KEYS for pair in values_of(key, document.content, space, arms))
    named = [(place, value) for place, value in values if is_reference(value)]
    if "model" not in document.content and not space.factors and not arms:
        named += [("", reference) for reference in kept]  # a run's study, whose models are only in its records
    if not named:
        return ()
    _refuse_misspelt_keys(document)
    found: dict[Plugin, None] = {}
    for place, reference in named:
        try:
            found |= dict.fromkeys(find_references([reference], folders, kept))
        except InputError as error:
            raise document.error([(place, str(error))]) from error
    try:
        load_plugins([*plugins, *found])
    except InputError as error:  # it starts with the file or module at fault
        places = [place for place, reference in named if str(error).startswith(reference.rpartition(":")[0])]
        raise document.error([((places or [named[0][0]])[0], str(error))]) from error
    return tuple(found)


def _is_source(key: str, text: str) -> bool:
    return key == "data.source" or (key.startswith("data.tests.") and not names_a_function(text))


def _is_no_path(key: str, text: str) -> bool:
    if key == "data.factory" or (key.startswith("data.tests.") and names_a_function(text)):
        return ".py:" not in text
    if _is_source(key, text):
        return text.startswith(HUB_PREFIX)
    return key == "resources.storage" and "://" in text


def _anchored(key: str, text: Any, folder: Path, is_overridden: bool, problems: Problems) -> Any:
    """An absolute path, where `text` is one. With --set it starts from the working directory, as in any command."""
    place, key = key, key.removeprefix("space.")
    if not isinstance(text, str) or not text or _is_no_path(key, text):
        return text
    path = absolute_path(Path.cwd() if is_overridden else folder, text)
    if not _is_source(key, text):
        return path
    if is_overridden and not os.path.exists(path):  # noqa: PTH110
        path = absolute_path(folder, text)
    name, exists = spelt_as(text, NAMED_SOURCES), os.path.exists(path)  # noqa: PTH110
    if name and exists and name != "fashion_mnist_sample":
        hint = f"write ./{text} for the folder; for the named source, rename the folder"
        problems.append((place, f"{text!r} is both a named source and a folder here; {hint}"))
    elif not name and not exists:
        problems.append((place, f"{path} does not exist; for a named source, {suggest(text, NAMED_SOURCES)}"))
    return name or path


def _anchor_paths(document: Document, folder: Path, problems: Problems) -> None:
    keys = ["data.source", "data.factory", "data.root", "resources.storage"]
    if isinstance(tests := value_at(document.content, "data.tests"), dict):
        keys += [f"data.tests.{name}" for name in tests]
    # A teacher in the file stays relative, as in its arms.
    if "train.teacher" in document.overridden and unless_off(value_at(document.content, "train.teacher")):
        keys.append("train.teacher")
    for key in keys:
        is_overridden = key in document.overridden or key.rpartition(".")[0] in document.overridden & {"data.tests"}
        if isinstance(text := value_at(document.content, key), str):
            document.content = with_value(document.content, key, _anchored(key, text, folder, is_overridden, problems))
    space = document.content.get("space")
    for key, entry in flatten(space) if isinstance(space, dict) else ():
        if key in ("data.source", "data.factory") and isinstance(levels := value_at(entry, "choice"), list):
            place = f"space.{key}"
            levels[:] = (_anchored(place, level, folder, place in document.overridden, problems) for level in levels)


def _when_problems(spec: StudySpec, space: Space) -> Problems:
    """A misspelt argument in a `when` would turn its factor off without a word."""
    arguments = all_settings(spec.model.model_dump(), spec.train)["model"].get("args", {})
    known = [*(f"model.args.{name}" for name in arguments), *(factor.key for factor in space.factors)]
    return [
        (f"space.{factor.key}.when", f"{key} has no value here; {suggest(key, known)}")
        for factor in space.factors
        for key in (condition.key for condition in factor.when)
        if key.startswith("model.args.") and key not in known and key.count(".") == 2 and not space.mixes_families
    ]


def _leak_problems(spec: StudySpec) -> Problems:
    why = "leaves no unseen images to compare models on, so it is for one model alone; see `ablate retrain`"
    return [("data.train_on_val", why)] if spec.data.train_on_val and (spec.space or spec.ablation) else []


def _logger_problems(spec: StudySpec) -> Problems:
    """TensorBoard's files are written by a library that comes with Ray."""
    missing = [name for name in spec.logging if name != "tensorboard" and not find_spec(name)]
    return [("logging", f"{name} is not installed; run: pip install 'ablate[{name}]'") for name in missing]
