"""A study: its validated sections, and the model and recipe that any change to them gives."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ablate.errors import InvalidSettings
from ablate.registry import declared_options
from ablate.study.data import DataSpec
from ablate.study.defaults import with_run_defaults
from ablate.study.factors import Arms, values_of
from ablate.study.model import FAMILY_KEYS, ModelSpec, family_of, takes
from ablate.study.problems import validated
from ablate.study.reading import Document, value_at, with_value
from ablate.study.sections import StudySpec
from ablate.study.space import SELECTORS, Space
from ablate.study.train import TrainSpec
from ablate.usercode.plugins import Plugin
from ablate.usercode.references import default_arguments, is_reference

HUB_NAME = re.compile(r"(?:hf[-_]hub:|(?=timm/))([\w.-]+/[\w.-]+)")
OFF_HUB = "timm:"  # before the name of one of the few models for which timm gives a URL and no place on the hub
# Where a value of the form `file.py:name` is the user's code, to be loaded, sent to workers and kept with the run.
REFERENCE_KEYS = ("model.factory", "train.loss", "train.optimizer", "train.augment", "train.teacher_factory")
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
    arms: Arms
    plugins: tuple[Plugin, ...]
    document: Document
    folder: Path  # what relative paths start from
    run_defaults: Mapping[str, Any] | None  # those that its run began with, if it has one
    metric: str = "accuracy"  # this and the next follow from the data: see `plan.scoring`
    auto_weights: str = "none"
    auto_augment: Mapping[str, Any] = field(default_factory=dict)  # keys of `train`: see `plan.augmenting`
    data_level: Mapping[str, Any] = field(default_factory=dict)  # the conditions that `spec.data` has taken on

    def on_each_dataset(self) -> list["Study"]:
        """One for each combination of the keys of `data` in the space."""
        studies, space = [], self.space.of_data
        for level in map(space.values, space.points()):
            section = self.spec.data.model_dump() | {key.removeprefix("data."): value for key, value in level.items()}
            try:
                data = validated(DataSpec, section, "data") if level else self.spec.data
            except InvalidSettings as error:
                raise self.document.error([(f"space.{next(iter(level))}", why) for _, why in error.problems]) from None
            studies.append(replace(self, spec=self.spec.model_copy(update={"data": data}), data_level=level))
        return studies

    @property
    def factors(self) -> list[str]:
        keys = [factor.key for factor in self.space.factors] + [key for arm in self.arms.values() for key in arm]
        return list(dict.fromkeys(keys))

    def filled_in(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json", exclude={"search" if self.spec.ablation else "ablation"})

    @property
    def factories(self) -> dict[str, str]:
        """The module that each reference was found as."""
        return {plugin.reference: plugin.module for plugin in self.plugins if plugin.reference and plugin.module}

    def values_of(self, key: str) -> list[tuple[str, Any]]:
        return values_of(key, self.document.content, self.space, self.arms)

    def sets(self, key: str) -> bool:
        """Whether the file gives it a value anywhere, even one that turns it off."""
        return key in self.factors or value_at(self.document.content, key) is not None

    @property
    def has_resized_crops(self) -> bool:
        return any(value == "resized" for _, value in self.values_of("train.crop"))

    def configure(self, changes: Mapping[str, Any]) -> tuple[ModelSpec, TrainSpec]:
        """The model and recipe with dotted keys overridden. Raises InvalidSettings."""
        sections = {key: self.document.content.get(key, {}) for key in ("model", "train")}
        if "model.pool" in changes and not self._is_set_by_arms("model.pool"):  # a factor changes nothing else
            sections["model"] = sections["model"] | self.spec.model.model_dump(include={"embed_norm", "norm_eps"})
        sections["model"] = self._inherited(sections["model"], changes)
        optimizer = self.spec.train.optimizer
        if "optimizer" in sections["train"] and changes.get("train.optimizer", optimizer) != optimizer:
            sections["train"] = sections["train"] | {"optimizer_args": {}}  # they are for the file's own optimiser
        for key, value in changes.items():
            sections = with_value(sections, key, value)
        sections = with_run_defaults(sections, self.run_defaults)
        model = validated(ModelSpec, sections["model"], "model")
        train = validated(TrainSpec, sections["train"], "train")
        if train.class_weights == "auto":
            train = train.model_copy(update={"class_weights": self.auto_weights})
        if train.augment == "auto":
            train = train.model_copy(update=self.auto_augment)
        return model, train

    def _is_set_by_arms(self, key: str) -> bool:
        """Beside named arms, a key of the space is a condition, which acts as any factor does."""
        return bool(self.arms) and all(factor.key != key for factor in self.space.factors)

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
        if any(key in changes and self._is_set_by_arms(key) for key in (*SELECTORS, *NAMING_THE_BACKBONE)):
            return {}
        kept = section.keys() - {"weights"} if family_of(selected) == model.family else {"input_size"}
        return {key: value for key, value in section.items() if key in kept}

    def idle_at(self, changes: Mapping[str, Any]) -> set[str]:
        """The factors that do not apply after these changes: their `when` fails, or they are another family's."""
        idle: set[str] = set()
        waiting = {factor.key for factor in self.space.conditional}
        for factor in self.space.conditional:
            settled = {key: value for key, value in changes.items() if key not in idle and key not in waiting}
            needs_family = self.space.depends_on_family(factor.key)
            foreign = needs_family and not _varies_in(family_of(self._selected(settled)), factor.key.split(".")[1])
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
        path = absolute_path(self.folder, weights)
        is_published = HUB_NAME.fullmatch(weights) or weights.startswith(OFF_HUB)
        return weights if is_published and not Path(path).exists() else path


def _varies_in(family: str, key: str) -> bool:
    """Of a factory, `pretrained` states a fact and loads nothing, so it varies only for the timm models beside it."""
    return takes(family, key) and (family, key) != ("factory", "pretrained")


def absolute_path(folder: Path, text: str) -> str:
    return os.path.normpath(folder / os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 - never raises


def references_in(model: Mapping[str, Any], train: Mapping[str, Any]) -> dict[str, str]:
    """By dotted key, those of a trial's settings that name the user's code."""
    values = {key: value_at({"model": model, "train": train}, key) for key in REFERENCE_KEYS}
    return {key: value for key, value in values.items() if is_reference(value)}


def json_schema() -> str:
    """The study file's JSON Schema, for editors."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **StudySpec.model_json_schema()}
    return json.dumps(schema | {"title": "ablate study file"}, indent=1) + "\n"
