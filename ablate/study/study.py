"""Loading a study: all of a file's problems at once, or a frozen `Study`."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ablate.errors import InputError, suggest
from ablate.registry import declared_options, spelt_as
from ablate.study.data import HUB_PREFIX, NAMED_SOURCES
from ablate.study.defaults import with_run_defaults
from ablate.study.model import FAMILY_KEYS, ModelSpec, family_of, takes
from ablate.study.problems import Problems, explain, validated
from ablate.study.reading import ALTERNATIVES, Document, flatten, value_at, with_value
from ablate.study.sections import StudySpec
from ablate.study.space import SELECTORS, Space, checked_value, is_of_one_family, parse_space
from ablate.study.train import LENGTH, TrainSpec
from ablate.usercode.factories import default_arguments, find_factories
from ablate.usercode.plugins import Plugin, find_plugin, load_plugins

HUB_NAME = re.compile(r"(?:hf[-_]hub:|(?=timm/))([\w.-]+/[\w.-]+)")
NAMING_THE_BACKBONE = ("model.preset", "model.block")  # so an arm that sets one leaves a timm or factory baseline


def all_settings(model: Mapping[str, Any], train: TrainSpec) -> dict[str, Any]:
    """Both sections, with the defaults that the user's own code declares."""
    defaults = {"options": declared_options(), "args": default_arguments(model.get("factory"))}
    declared = {key: values | model[key] for key, values in defaults.items() if key in model}
    return {"model": {**model, **declared}, "train": train.model_dump(mode="json")}


@dataclass(frozen=True)
class Study:
    spec: StudySpec
    space: Space
    arms: dict[str, dict[str, Any]]  # name -> the dotted keys that it changes
    plugins: tuple[Plugin, ...]
    document: Document
    folder: Path  # what relative paths start from
    run_defaults: Mapping[str, Any] | None  # those that its run began with, if it has one
    metric: str = "accuracy"  # this and the next follow from the data: see `plan.scoring`
    auto_weights: str = "none"

    @property
    def factors(self) -> list[str]:
        keys = [factor.key for factor in self.space.factors] + [key for arm in self.arms.values() for key in arm]
        return list(dict.fromkeys(keys))

    def filled_in(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json", exclude={"search" if self.spec.ablation else "ablation"})

    @property
    def factories(self) -> dict[str, str]:
        """The module that each value of `model.factory` was found as."""
        return {plugin.factory: plugin.module for plugin in self.plugins if plugin.factory and plugin.module}

    def values_of(self, key: str) -> list[tuple[str, Any]]:
        return _values_of(key, self.document.content, self.space, self.arms)

    @property
    def has_resized_crops(self) -> bool:
        return any(value == "resized" for _, value in self.values_of("train.crop"))

    def configure(self, changes: Mapping[str, Any]) -> tuple[ModelSpec, TrainSpec]:
        """The model and recipe with dotted keys overridden. Raises InvalidSettings."""
        sections = {key: self.document.content.get(key, {}) for key in ("model", "train")}
        if "model.pool" in changes and not self.arms:  # so that this factor changes the pooling and nothing else
            sections["model"] = sections["model"] | self.spec.model.model_dump(include={"embed_norm", "norm_eps"})
        sections["model"] = self._inherited(sections["model"], changes)
        for key, value in changes.items():
            sections = with_value(sections, key, value)
        sections = with_run_defaults(sections, self.run_defaults)
        model = validated(ModelSpec, sections["model"], "model")
        train = validated(TrainSpec, sections["train"], "train")
        if train.class_weights == "auto":
            train = train.model_copy(update={"class_weights": self.auto_weights})
        return model, train

    def names_a_model(self, changes: Mapping[str, Any]) -> bool:
        """Whether changes choose the model itself, and not only its settings."""
        selected = self._selected(changes)
        return any(changes.get(key) for key in SELECTORS) or family_of(selected) != self.spec.model.family

    def _selected(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The values of `timm` and `factory` after the changes."""
        now = {family: getattr(self.spec.model, family) for family in FAMILY_KEYS}
        given = {family: changes[key] for family in FAMILY_KEYS if (key := f"model.{family}") in changes}
        names_one = any(given.values()) or (self.arms and any(changes.get(key) for key in NAMING_THE_BACKBONE))
        return (dict.fromkeys(now) if names_one else now) | given

    def _inherited(self, section: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """An arm that names another model takes none of the file's keys. A factor keeps those that still apply."""
        selected, model = self._selected(changes), self.spec.model
        if all(getattr(model, family) == name for family, name in selected.items()):
            return section
        if self.arms:
            return {}
        kept = section.keys() - {"weights"} if family_of(selected) == model.family else {"input_size"}
        return {key: value for key, value in section.items() if key in kept}

    def idle_at(self, changes: Mapping[str, Any]) -> set[str]:
        """The factors that do not apply after these changes: their `when` fails, or they are another family's."""
        idle: set[str] = set()
        waiting = {factor.key for factor in self.space.conditional}
        for factor in self.space.conditional:
            settled = {key: value for key, value in changes.items() if key not in idle and key not in waiting}
            needs_family = self.space.mixes_families and is_of_one_family(factor.key)
            foreign = needs_family and not takes(family_of(self._selected(settled)), factor.key.split(".")[1])
            if foreign or not all(c.key not in idle and c.holds(self._value(c.key, settled)) for c in factor.when):
                idle.add(factor.key)
            waiting.remove(factor.key)
        return idle

    def applicable(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        idle = self.idle_at(changes)
        return {key: value for key, value in changes.items() if key not in idle}

    def _value(self, key: str, changes: Mapping[str, Any]) -> Any:
        if key in changes:
            return changes[key]
        model, train = self.configure(changes)
        return value_at(all_settings(model.model_dump(mode="json"), train), key)

    def weights_source(self, weights: str) -> str:
        """A hub name as it is, or a file's absolute path."""
        path = _path(self.folder, weights)
        return weights if HUB_NAME.fullmatch(weights) and not Path(path).exists() else path


def build_study(
    document: Document,
    folder: Path,
    code_folders: Sequence[Path],
    run_defaults: Mapping[str, Any] | None,
    model_problems: Callable[[dict[str, Any], set[str], Problems], Problems],
    kept_factories: Mapping[str, str] | None = None,
) -> Study:
    """`model_problems` gets the sections, the keys that vary and the problems so far: only a family knows its own.

    `kept_factories` is a run's: the module in `code_folders` for each value of `model.factory`.
    """
    problems = list(document.problems)
    _anchor_paths(document, folder, problems)
    content = document.content
    if content.get("search") is not None and content.get("ablation") is not None:
        problems.append(("ablation", "give `search` or `ablation`, not both"))
    elif content.get("ablation") is None and content.get("search") is None:
        content["search"] = {}

    plugins = _load_plugins(document, code_folders)
    space = parse_space(content["space"], problems) if isinstance(content.get("space"), dict) else Space()
    arms = _named_arms(value_at(content, "ablation.arms"), problems)
    _borrow_family(content, space)
    plugins += _load_factories(document, plugins, space, arms, code_folders, kept_factories or {})
    content = with_run_defaults(content, run_defaults)
    varied = {factor.key for factor in space.factors}
    for key in sorted(varied):
        if key in ("model.heads", "model.embed_dim", "train.warmup") and (other := ALTERNATIVES[key]) in varied:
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


def _load_plugins(document: Document, folders: Sequence[Path]) -> tuple[Plugin, ...]:
    try:
        names = StudySpec(plugins=document.content.get("plugins", ())).plugins
    except ValidationError:
        return ()  # reported with the rest of the file
    try:
        plugins = tuple(dict.fromkeys(find_plugin(name, *folders) for name in names))
        if len({plugin.name for plugin in plugins}) < len(plugins):
            raise InputError("two plugin files have the same name")
        load_plugins(plugins)
    except InputError as error:
        raise document.error([("plugins", str(error))]) from error
    return plugins


def _values_of(
    key: str, content: Mapping[str, Any], space: Space, arms: Mapping[str, dict[str, Any]]
) -> list[tuple[str, Any]]:
    """Each value that the file gives to a key of words or switches, as (place in the file, value)."""
    found = []
    with suppress(ValueError):  # reported with the rest of the file
        found.append((key, checked_value(key, value_at(content, key))))
    found += [(f"space.{key}", level) for d in space.dimensions if d.name == key for level in d.levels]
    found += [(f"ablation.arms.{name}.{key}", changes.get(key)) for name, changes in arms.items()]
    return [(place, value) for place, value in found if value]


def _borrow_family(content: dict[str, Any], space: Space) -> None:
    """`model` may give `args` or `pretrained` alone, for models that only the space names. It then means the first."""
    model = content.get("model")
    if isinstance(model, dict) and not model.keys() & FAMILY_KEYS.keys() and model.keys() & {"args", "pretrained"}:
        named = ({key.removeprefix("model."): v} for key in SELECTORS for _, v in _values_of(key, {}, space, {}))
        content["model"] = next(named, {}) | model


def _load_factories(
    document: Document,
    plugins: tuple[Plugin, ...],
    space: Space,
    arms: Mapping[str, dict[str, Any]],
    folders: Sequence[Path],
    kept: Mapping[str, str],
) -> tuple[Plugin, ...]:
    # A run's study without a `model` section is rebuilt from its records, and needs all that the run has kept.
    named = _values_of("model.factory", document.content, space, arms)
    named = named or [("model.factory", reference) for reference in kept if "model" not in document.content]
    found: dict[Plugin, None] = {}
    for place, reference in named:
        try:
            found |= dict.fromkeys(find_factories([reference], folders, kept))
        except InputError as error:
            raise document.error([(place, str(error))]) from error
    try:
        if found:
            load_plugins([*plugins, *found])
    except InputError as error:  # it names the file at fault
        raise document.error([(named[0][0] if len(found) == 1 else "model.factory", str(error))]) from error
    return tuple(found)


def _path(folder: Path, text: str) -> str:
    return os.path.normpath(folder / os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 - never raises


def _is_no_path(key: str, text: str) -> bool:
    if key == "data.factory":
        return ".py:" not in text
    return text.startswith(HUB_PREFIX) if key == "data.source" else key == "resources.storage" and "://" in text


def _anchor_paths(document: Document, folder: Path, problems: Problems) -> None:
    """Make paths absolute. One given with --set starts from the working directory, as in any command."""
    for key in ("data.source", "data.factory", "data.root", "resources.storage"):
        text = value_at(document.content, key)
        if not isinstance(text, str) or not text or _is_no_path(key, text):
            continue
        path = _path(Path.cwd() if key in document.overridden else folder, text)
        if key in document.overridden and key == "data.source" and not os.path.exists(path):  # noqa: PTH110
            path = _path(folder, text)
        if key == "data.source":
            name, exists = spelt_as(text, NAMED_SOURCES), os.path.exists(path)  # noqa: PTH110
            if name and exists and name != "fashion_mnist_sample":
                hint = f"write ./{text} for the folder; for the named source, rename the folder"
                problems.append((key, f"{text!r} is both a named source and a folder here; {hint}"))
            elif not name and not exists:
                problems.append((key, f"{path} does not exist; for a named source, {suggest(text, NAMED_SOURCES)}"))
            path = name or path
        document.content = with_value(document.content, key, path)


def _named_arms(section: Any, problems: Problems) -> dict[str, dict[str, Any]]:
    arms: dict[str, dict[str, Any]] = {}
    for name, changes in section.items() if isinstance(section, dict) else ():
        arms[name] = {}
        for key, value in flatten(changes) if isinstance(changes, dict) else ():
            try:
                arms[name][key] = checked_value(key, value)
            except ValueError as error:
                problems.append((f"ablation.arms.{name}.{key}", str(error)))
    return arms


def _design_problems(spec: StudySpec, space: Space) -> Problems:
    if not (ablation := spec.ablation):
        return []
    if ablation.resize and not ablation.match:
        return [("ablation.resize", "names what `match` changes, so add `match: flops` or `match: params`")]
    if ablation.design == "arms" or ablation.arms:
        beside = [LENGTH] if ablation.design == "arms" else []
        if ablation.design not in ("arms", "cumulative") or any(f.key not in beside for f in space.factors):
            lengths = f"; beside `design: arms`, it may hold {LENGTH} alone" * bool(spec.space)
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


def json_schema() -> str:
    """The study file's JSON Schema, for editors."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **StudySpec.model_json_schema()}
    return json.dumps(schema | {"title": "ablate study file"}, indent=1) + "\n"
