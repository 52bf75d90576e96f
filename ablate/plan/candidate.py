"""One model with its recipe: resolved, counted and named by what it computes."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ablate.models.family import Architecture, Counts
from ablate.store.records import Phase, TrialRecord
from ablate.study.defaults import BEFORE_IT_EXISTED, present_defaults
from ablate.study.model import ModelSpec
from ablate.study.train import TrainSpec

LONGEST_LABEL = 64
# Any other setting joins a key only where it differs from what ablate did before it had that setting.
ALWAYS_IN_KEY = {
    *("epochs", "batch_size", "lr", "optimizer", "weight_decay", "schedule", "warmup", "warmup_epochs", "min_lr"),
    *("label_smoothing", "clip_grad", "crop", "flip", "randaugment", "mixup", "cutmix", "erasing", "precision"),
}


@dataclass(frozen=True, eq=False)
class Candidate:
    factors: dict[str, Any]
    model: ModelSpec  # with `pretrained` and `normalise` settled: see `Planner`
    train: TrainSpec
    architecture: Architecture
    counts: Counts
    weights_digest: str | None
    stored_keys: Mapping[str, str]  # see `Planner.adopt`
    teacher_digest: str | None = None
    dataset: str | None = None  # as in its records

    @cached_property
    def key(self) -> str:
        return self._key_of(self.architecture)

    @cached_property
    def function_key(self) -> str:
        """The same for models that differ only in how they get one result, as `pad` and `mask` do."""
        return self._key_of(self.architecture.function())

    def _key_of(self, architecture: Architecture) -> str:
        key = trial_key(architecture, self.train, self.weights_digest, self.model.normalise, self.teacher_digest)
        key = on_dataset(key, self.dataset)
        return self.stored_keys.get(key, key)

    @property
    def flops(self) -> int:
        return self.counts.flops

    @property
    def params(self) -> int:
        return self.counts.params

    def record(self, trial: int, seed: int, phase: Phase = "main", **fields: Any) -> TrialRecord:
        description = self.architecture.describe()
        if arm := fields.get("arm"):
            name = _as_name(arm) + (f"-lr{self.train.lr:g}" if phase == "tune" else f"-seed{seed}")
        else:
            name = _as_name(description.label)
        return TrialRecord(
            trial=trial,
            phase=phase,
            name=f"{trial:03d}-{name}",
            key=self.key,
            function_key=self.function_key,
            seed=seed,
            dataset=self.dataset,
            factors=self.factors,
            model=self.architecture.settings(self.model),
            train=self.train.model_dump(mode="json"),
            traits=description.traits,
            stages=description.stages,
            flops=self.flops,
            params=self.params,
            **fields,
        )


def trial_key(
    architecture: Architecture,
    train: TrainSpec,
    weights_digest: str | None,
    normalise: Any,
    teacher_digest: str | None = None,
) -> str:
    """A hash of what a trial computes, which no later setting or default changes."""
    recipe = {
        name: value
        for name, value in train.model_dump(mode="json").items()
        if name in ALWAYS_IN_KEY or value != BEFORE_IT_EXISTED.get(key := f"train.{name}", present_defaults()[key])
    }
    if not train.has_own_augmentation:  # a level is no more than the keys that it has set
        recipe.pop("augment", None)
    if teacher_digest:  # in place of where it lies
        recipe["teacher"] = teacher_digest
    if normalise != BEFORE_IT_EXISTED["model.normalise"]:
        recipe["normalise"] = normalise
    text = json.dumps([architecture.identity(), recipe, weights_digest], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def on_dataset(key: str, dataset: str | None) -> str:
    """In a run of several data sets, the same settings on another are another trial."""
    return hashlib.sha256(f"{key} {dataset}".encode()).hexdigest()[:16] if dataset else key


def _as_name(label: str) -> str:
    """Ray names a folder after a trial."""
    name = re.sub(r"[^\w.=+-]+", "_", label).strip("_")
    # Never within a value, which would then read as another.
    return name if len(name) <= LONGEST_LABEL else re.sub(r"[-_][^-_]*$", "", name[: LONGEST_LABEL + 1])
