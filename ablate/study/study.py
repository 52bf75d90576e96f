"""Loading a study: all of a file's problems at once, or a frozen `Study`."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ablate.errors import InputError, suggest
from ablate.registry import spelt_as
from ablate.study.data import HUB_PREFIX, NAMED_SOURCES
from ablate.study.defaults import with_run_defaults
from ablate.study.model import ModelSpec
from ablate.study.plugins import Plugin, find_plugin, load_plugins
from ablate.study.problems import Problems, explain, validated
from ablate.study.reading import Document, flatten, value_at, with_value
from ablate.study.sections import StudySpec
from ablate.study.space import Space, checked_value, parse_space
from ablate.study.train import TrainSpec

HUB_NAME = re.compile(r"(?:hf[-_]hub:|(?=timm/))([\w.-]+/[\w.-]+)")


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

    def configure(self, changes: Mapping[str, Any]) -> tuple[ModelSpec, TrainSpec]:
        """The model and recipe with dotted keys overridden. Raises InvalidSettings."""
        sections = {key: self.document.content.get(key, {}) for key in ("model", "train")}
        if "model.pool" in changes and not self.arms:  # so that this factor changes the pooling and nothing else
            sections["model"] = sections["model"] | self.spec.model.model_dump(include={"embed_norm", "norm_eps"})
        for key, value in changes.items():
            sections = with_value(sections, key, value)
        sections = with_run_defaults(sections, self.run_defaults)
        model, train = (
            validated(ModelSpec, sections["model"], "model"),
            validated(TrainSpec, sections["train"], "train"),
        )
        return model, train.model_copy(
            update={"class_weights": self.auto_weights} if train.class_weights == "auto" else {}
        )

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
) -> Study:
    """`model_problems` gets the sections, the keys that vary and the problems so far: only a family knows its own."""
    problems = list(document.problems)
    _anchor_paths(document, folder, problems)
    content = document.content
    if content.get("search") is not None and content.get("ablation") is not None:
        problems.append(("ablation", "give `search` or `ablation`, not both"))
    elif content.get("ablation") is None and content.get("search") is None:
        content["search"] = {}

    content = with_run_defaults(content, run_defaults)
    plugins = _load_plugins(document, code_folders)
    space = parse_space(content["space"], problems) if isinstance(content.get("space"), dict) else Space()
    arms = _named_arms(value_at(content, "ablation.arms"), problems)
    varied = {factor.key for factor in space.factors}
    for key in sorted(varied):
        if key.endswith("head_dim") and "model.heads" in varied:
            problems.append((f"space.{key}", "vary heads or head_dim, not both"))
        if key.endswith("warmup_epochs") and "train.warmup" in varied:
            problems.append((f"space.{key}", "vary warmup or warmup_epochs, not both"))
    try:
        spec = StudySpec.model_validate(content)
    except ValidationError as error:
        problems += explain(error, StudySpec)
    else:
        problems += _design_problems(spec, space)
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
    if ablation.design == "arms" or ablation.arms:
        if spec.space or ablation.design != "arms":
            return [("ablation.arms", "named arms take the place of `space`, and of the other designs")]
        return [] if ablation.arms else [("ablation.design", "this design needs `arms`")]
    if not spec.space:
        return [("ablation", "nothing varies; add a `space`, or named `arms`")]
    return [
        (f"space.{factor.key}", "an ablation needs separate levels; use `choice`, or add a `step`")
        for factor in space.factors
        if any(dimension.count == float("inf") for dimension in factor.dimensions)
    ]


def json_schema() -> str:
    """The study file's JSON Schema, for editors."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **StudySpec.model_json_schema()}
    return json.dumps(schema | {"title": "ablate study file"}, indent=1) + "\n"
