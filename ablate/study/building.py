"""Loading a study: all of a file's problems at once, or a frozen `Study`."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ablate.errors import InputError, suggest
from ablate.registry import spelt_as
from ablate.study.data import HUB_PREFIX, NAMED_SOURCES
from ablate.study.defaults import with_run_defaults
from ablate.study.factors import Arms, parse_arms, parse_space, values_of
from ablate.study.model import FAMILY_KEYS
from ablate.study.problems import Problems, explain
from ablate.study.reading import ALTERNATIVES, Document, value_at, with_value
from ablate.study.sections import StudySpec
from ablate.study.space import SELECTORS, Space
from ablate.study.study import REFERENCE_KEYS, Study, absolute_path, all_settings
from ablate.study.train import LENGTH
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
        problems += _design_problems(spec, space) + _condition_problems(spec, space) + _leak_problems(spec)
        problems += _logger_problems(spec)
    problems += model_problems(content, set() if content.get("ablation") is not None else varied, problems)
    if problems:
        raise document.error(problems)
    return Study(spec, space, arms, plugins, document, folder, run_defaults)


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


def _is_no_path(key: str, text: str) -> bool:
    if key == "data.factory":
        return ".py:" not in text
    if key == "data.source":
        return text.startswith(HUB_PREFIX)
    return key == "resources.storage" and "://" in text


def _anchor_paths(document: Document, folder: Path, problems: Problems) -> None:
    """Make paths absolute. One given with --set starts from the working directory, as in any command."""
    # A teacher in the file stays relative, as in its arms.
    teacher = document.overridden & {"train.teacher"} if unless_off(value_at(document.content, "train.teacher")) else ()
    for key in ("data.source", "data.factory", "data.root", "resources.storage", *teacher):
        text = value_at(document.content, key)
        if not isinstance(text, str) or not text or _is_no_path(key, text):
            continue
        path = absolute_path(Path.cwd() if key in document.overridden else folder, text)
        if key in document.overridden and key == "data.source" and not os.path.exists(path):  # noqa: PTH110
            path = absolute_path(folder, text)
        if key == "data.source":
            name, exists = spelt_as(text, NAMED_SOURCES), os.path.exists(path)  # noqa: PTH110
            if name and exists and name != "fashion_mnist_sample":
                hint = f"write ./{text} for the folder; for the named source, rename the folder"
                problems.append((key, f"{text!r} is both a named source and a folder here; {hint}"))
            elif not name and not exists:
                problems.append((key, f"{path} does not exist; for a named source, {suggest(text, NAMED_SOURCES)}"))
            path = name or path
        document.content = with_value(document.content, key, path)


def _design_problems(spec: StudySpec, space: Space) -> Problems:
    if not (ablation := spec.ablation):
        return []
    if ablation.resize and not ablation.match:
        return [("ablation.resize", "names what `match` changes, so add `match: flops` or `match: params`")]
    if ablation.design == "arms" or ablation.arms:
        beside = [LENGTH] if ablation.design == "arms" else []
        if ablation.design not in ("arms", "cumulative") or any(f.key not in beside for f in space.factors):
            lengths = f"; beside `design: arms`, it may hold {LENGTH} alone" if spec.space else ""
            return [("ablation.arms", f"named arms take the place of `space`, and of the designs over it{lengths}")]
        if any(factor.when for factor in space.factors):
            return [(f"space.{LENGTH}.when", "named arms are all compared at each length, so remove `when`")]
        if not ablation.arms:
            return [("ablation.design", "this design needs `arms`")]
    elif not spec.space:
        return [("ablation", "nothing varies; add a `space`, or named `arms`")]
    return [
        (f"space.{factor.key}", "an ablation needs separate levels; use `choice`, or add a `step`")
        for factor in space.factors
        if any(dimension.count == float("inf") for dimension in factor.dimensions)
    ]


def _condition_problems(spec: StudySpec, space: Space) -> Problems:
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
