"""Turns a study's settings into candidates, or says why they make none."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from pydantic import ValidationError

from ablate.errors import InputError, InvalidSettings
from ablate.models.checkpoints import State, read_checkpoint, weights_file
from ablate.models.windowed.backbone import Backbone
from ablate.models.windowed.cost import cost_of
from ablate.models.windowed.resolve import resolve
from ablate.models.windowed.specs import Architecture
from ablate.models.windowed.weights import adapt
from ablate.plan.candidate import Candidate
from ablate.store.records import TrialRecord
from ablate.study.model import ModelSpec
from ablate.study.problems import explain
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
        self.study, self.channels, self.classes = study, channels, classes
        self.weights: dict[str, tuple[State, str]] = {}  # by the value of `model.weights`, with the file's digest
        self._at = lru_cache(maxsize=30_000)(self._judge)
        self._weights_fault = lru_cache(maxsize=30_000)(self._fit_weights)

    def candidate(self, changes: Mapping[str, Any], factors: Mapping[str, Any] | None = None) -> Candidate:
        """The study's model and recipe with dotted keys overridden. Raises InvalidSettings."""
        return self._build(dict(changes if factors is None else factors), *self.study.configure(changes))

    def recorded(self, record: TrialRecord) -> Candidate:
        try:
            model = ModelSpec(**record.model)
        except ValidationError as error:  # as for a block that only a notebook registered
            faults = InvalidSettings(explain(error, ModelSpec, "model"))
            raise InputError(f"trial {record.trial} needs code that is not under `plugins`: {faults}") from None
        return self._build(record.factors, model, TrainSpec(**record.train))

    def at(self, point: Point) -> Candidate | Rejection:
        return self._at(tuple(point[dimension.name] for dimension in self.study.space.dimensions))

    def _judge(self, levels: tuple[Any, ...]) -> Candidate | Rejection:
        space, search = self.study.space, self.study.spec.search
        try:
            found = self.candidate(space.values({d.name: v for d, v in zip(space.dimensions, levels, strict=True)}))
        except InvalidSettings as error:
            return Rejection(*error.problems[0])
        if search and search.max_flops and found.cost.flops > search.max_flops:
            return Rejection("search.max_flops", "more FLOPs than the budget", found)
        if search and search.min_flops and found.cost.flops < search.min_flops:
            return Rejection("search.min_flops", "fewer FLOPs than the least asked for", found)
        if search and search.max_params and found.cost.params > search.max_params:
            return Rejection("search.max_params", "more parameters than the budget", found)
        return found

    def _build(self, factors: dict[str, Any], model: ModelSpec, train: TrainSpec) -> Candidate:
        architecture = resolve(model, self.study.spec.data.size, self.channels, self.classes)
        try:
            cost = cost_of(architecture)
        except InputError as error:
            raise InvalidSettings([("model.block", str(error))]) from error
        if cost.params > MAX_PARAMS:
            raise InvalidSettings([("model", f"{cost.params:,} parameters; the limit is {MAX_PARAMS:,}")])
        if not model.weights:
            return Candidate(factors, model, train, architecture, cost)
        if fault := self._weights_fault(model.weights, architecture):
            raise InvalidSettings([("model.weights", fault)])
        return Candidate(factors, model, train, architecture, cost, self.weights[model.weights][1])

    def load_weights(self, name: str) -> tuple[State, str]:
        if name not in self.weights:
            try:
                path = weights_file(self.study.weights_source(name))
                state = read_checkpoint(path)
            except InputError as error:
                varied = any(factor.key == "model.weights" for factor in self.study.space.factors)
                raise self.study.document.error([(f"{'space.' * varied}model.weights", str(error))]) from error
            with path.open("rb") as file:
                self.weights[name] = state, hashlib.file_digest(file, "sha256").hexdigest()
        return self.weights[name]

    def _fit_weights(self, name: str, architecture: Architecture) -> str | None:
        state, _ = self.load_weights(name)
        with torch.device("meta"):
            net = Backbone(architecture)
        try:
            adapt(net, state)
        except InputError as error:
            return str(error)
        return None
