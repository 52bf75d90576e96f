"""Turns a study's settings into candidates, or says why they make none."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from ablate.analysis.costs import Counted
from ablate.errors import InputError, InvalidSettings
from ablate.models.checkpoints import State, read_checkpoint, weights_digest
from ablate.models.families import resolve
from ablate.models.family import Architecture, DataShape
from ablate.plan.candidate import Candidate
from ablate.plan.identity import trial_key
from ablate.registry import declared_options
from ablate.store.records import TrialRecord
from ablate.study.model import ModelSpec, recorded_model
from ablate.study.reading import value_at
from ablate.study.space import Point
from ablate.study.study import Study
from ablate.study.train import TrainSpec

MAX_PARAMS = 5_000_000_000


@dataclass(frozen=True)
class Rejection:
    key: str
    reason: str
    candidate: Candidate | None = None  # set where the model is valid and only misses the budget


class Planner:
    def __init__(self, study: Study, channels: int, classes: int) -> None:
        self.study, self.shape = study, DataShape(study.spec.data.size, channels, classes)
        self.weights: dict[str, tuple[State, str]] = {}  # by the value of `model.weights`, with the file's digest
        self._stored_keys: dict[str, str] = {}
        self._at = lru_cache(maxsize=30_000)(self._judge)
        self._weights_fault = lru_cache(maxsize=30_000)(self._fit_weights)

    def adopt(self, records: Iterable[TrialRecord], digests: Mapping[str, str]) -> None:
        """Before anything is planned: a stored trial's settings keep its key, even if they hash otherwise today.

        They do when a plugin gains an option. Whether the network is still the same is for `resuming` to check.
        """
        for record in {record.key: record for record in records}.values():
            weights = record.model["weights"]
            if (architecture := self.architecture_of(record)) and (not weights or weights in digests):
                for part, stored in ((architecture, record.key), (architecture.function(), record.function_key)):
                    key = trial_key(part, TrainSpec(**record.train), digests.get(weights))
                    if key == stored or key not in self._stored_keys:
                        self._stored_keys[key] = stored

    def architecture_of(self, record: TrialRecord) -> Architecture | None:
        """None if its settings make no model today, as when its plugin is gone."""
        try:
            return resolve(recorded_model(record.model), self.shape)
        except InvalidSettings:
            return None

    def candidate(self, changes: Mapping[str, Any]) -> Candidate:
        """The study's model and recipe with dotted keys overridden. Raises InvalidSettings."""
        model, train = self.study.configure(changes)
        architecture = resolve(model, self.shape)
        built = {"model": architecture.settings(model), "train": train.model_dump(mode="json")}
        built["model"]["options"] = declared_options() | built["model"]["options"]
        return self._counted({key: value_at(built, key) for key in self.study.factors}, model, train, architecture)

    def recorded(self, record: TrialRecord) -> Candidate:
        try:
            model = recorded_model(record.model)
        except InvalidSettings as error:  # as for a block that only a notebook registered
            raise InputError(f"trial {record.trial} needs code that is not under `plugins`: {error}") from None
        return self._counted(record.factors, model, TrainSpec(**record.train), resolve(model, self.shape))

    def at(self, point: Point) -> Candidate | Rejection:
        return self._at(tuple(point[dimension.name] for dimension in self.study.space.dimensions))

    def missed_budget(self, model: Counted) -> tuple[str, str] | None:
        """The key of a limit that the model breaks, and how."""
        search = self.study.spec.search
        if search and search.max_flops and model.flops > search.max_flops:
            return "search.max_flops", "more FLOPs than the budget"
        if search and search.min_flops and model.flops < search.min_flops:
            return "search.min_flops", "fewer FLOPs than the least asked for"
        if search and search.max_params and model.params > search.max_params:
            return "search.max_params", "more parameters than the budget"
        return None

    def _judge(self, levels: tuple[Any, ...]) -> Candidate | Rejection:
        space = self.study.space
        try:
            found = self.candidate(space.values({d.name: v for d, v in zip(space.dimensions, levels, strict=True)}))
        except InvalidSettings as error:
            return Rejection(*error.problems[0])
        return Rejection(*missed, found) if (missed := self.missed_budget(found)) else found

    def _counted(
        self, factors: dict[str, Any], model: ModelSpec, train: TrainSpec, architecture: Architecture
    ) -> Candidate:
        counts = architecture.count()
        if counts.params > MAX_PARAMS:
            raise InvalidSettings([("model", f"{counts.params:,} parameters; the limit is {MAX_PARAMS:,}")])
        if model.weights and (fault := self._weights_fault(model.weights, architecture)):
            raise InvalidSettings([("model.weights", fault)])
        digest = self.weights[model.weights][1] if model.weights else None
        return Candidate(factors, model, train, architecture, counts, digest, self._stored_keys)

    def load_weights(self, name: str) -> tuple[State, str]:
        if name not in self.weights:
            try:
                state = read_checkpoint(source := self.study.weights_source(name))
            except InputError as error:
                varied = any(factor.key == "model.weights" for factor in self.study.space.factors)
                raise self.study.document.error([(f"{'space.' * varied}model.weights", str(error))]) from error
            self.weights[name] = state, weights_digest(source)
        return self.weights[name]

    def load_all_weights(self) -> None:
        """Also those that only a later point of the space would ask for."""
        for dimension in self.study.space.dimensions:
            for name in filter(None, dimension.levels) if dimension.name == "model.weights" else ():
                self.load_weights(name)

    def _fit_weights(self, name: str, architecture: Architecture) -> str | None:
        state, _ = self.load_weights(name)
        try:
            with torch.device("meta"):
                architecture.build(state)
        except InputError as error:
            return str(error)
        return None
