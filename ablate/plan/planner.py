"""Turns a study's settings into candidates, or says why they make none."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ablate.analysis.costs import HasCosts
from ablate.console import notify
from ablate.errors import InputError, InvalidSettings
from ablate.models.counting import uncounted_warning
from ablate.models.families import resolve
from ablate.models.family import Architecture, DataShape
from ablate.models.pretrained.config import PretrainedWeights
from ablate.plan.candidate import Candidate, on_dataset, trial_key
from ablate.store.records import TrialRecord
from ablate.study.model import WINDOWED, ModelSpec, recorded_model
from ablate.study.reading import value_at
from ablate.study.recipes import tuned_as
from ablate.study.space import Point
from ablate.study.study import Study, absolute_path, all_settings
from ablate.study.train import TrainSpec
from ablate.study.values import IMAGENET, for_channels
from ablate.training.dry_run import dry_run, unusual_parts
from ablate.training.loss.teacher import Teacher

MAX_PARAMS = 5_000_000_000


@dataclass(frozen=True)
class Rejection:
    key: str
    reason: str
    candidate: Candidate | None = None  # set where the model is valid and only misses the budget


class Planner:
    def __init__(
        self, study: Study, channels: int, classes: int, class_names: Sequence[str] = (), dataset: str | None = None
    ) -> None:
        """It plans for one data set: `dataset` is its id, in a run of several."""
        self.study, self.shape = study, DataShape(study.spec.data.size, channels, classes)
        self._class_names, self.dataset = class_names, dataset
        self.weights: dict[str, PretrainedWeights] = {}  # by the value of `model.weights`
        self.teachers: dict[str, Teacher] = {}  # by the value of `train.teacher`
        self._said: set[str] = set()
        self._stored_keys: dict[str, str] = {}
        self._at = lru_cache(maxsize=30_000)(self._at_levels)
        self._weights_fault = lru_cache(maxsize=30_000)(self._find_weights_fault)

    @property
    def digests(self) -> dict[str, str]:
        """Of the pretrained weights and the teachers that have been read."""
        return {name: each.digest for read in (self.weights, self.teachers) for name, each in read.items()}

    def adopt(self, records: Iterable[TrialRecord], digests: Mapping[str, str]) -> None:
        """Before anything is planned: a stored trial's settings keep its key, even if they hash otherwise today.

        They do when a plugin gains an option. Whether the network is still the same is for `code_changes` to check.
        """
        for record in {record.key: record for record in records}.values():
            weights, teacher = record.model["weights"], digests.get(record.train["teacher"])
            if (architecture := self.architecture_of(record)) and (not weights or weights in digests):
                train = TrainSpec(**record.train)
                for part, stored in ((architecture, record.key), (architecture.function(), record.function_key)):
                    key = trial_key(part, train, digests.get(weights), record.model["normalise"], teacher)
                    key = on_dataset(key, self.dataset)
                    if key == stored or key not in self._stored_keys:
                        self._stored_keys[key] = stored

    def architecture_of(self, record: TrialRecord) -> Architecture | None:
        """None if its settings make no model today, as when its plugin is gone, or if it is of another data set."""
        if record.dataset != self.dataset:
            return None
        try:
            return resolve(recorded_model(record.model), self.shape)
        except InvalidSettings:
            return None

    def candidate(self, changes: Mapping[str, Any]) -> Candidate:
        """The study's model and recipe with dotted keys overridden. Raises InvalidSettings."""
        idle = self.study.idle_at(changes)
        changes = {key: value for key, value in changes.items() if key not in idle}
        model, train = self.study.configure(changes)
        model = self._with_head_settled(model)
        if train.has_own_loss:  # so that its record claims neither
            train = train.model_copy(update={"label_smoothing": 0.0, "class_weights": "none"})
        architecture = resolve(model, self.shape)
        built = all_settings(architecture.settings(model), train)
        factors = {key: None if key in idle else value_at(built, key) for key in self.study.factors}
        factors |= self.study.data_level
        candidate = self._assemble(factors, model, train, architecture)
        if weights := candidate.model.weights:
            given = {key.removeprefix("model."): value for key, value in changes.items()}
            architecture.require_stated(self.study.document.content.get("model", {}) | given, self.weights[weights])
            if not model.input_size and not self.study.sets("data.image_size"):
                self._note_resolution(weights)
        return candidate

    def dry_run(self, candidate: Candidate) -> None:
        """Raises InvalidSettings if the model would not train with its recipe."""
        train = candidate.train
        for remark in candidate.architecture.dry_run():
            self._say_once(remark)
        if unusual_parts(train):
            for remark in dry_run(candidate.architecture, train, self.teachers.get(train.teacher or "")):
                self._say_once(remark)
        study, is_tuned = self.study, self.study.spec.ablation and self.study.spec.ablation.tune
        if not tuned_as(train.optimizer) and study.sets("train.optimizer") and not (is_tuned or study.sets("train.lr")):
            self._say_once(
                f"No rate is known for {train.optimizer}, so it starts from Adam's, {train.lr:g}. "
                "Set train.lr, or ablation.tune."
            )

    def _with_head_settled(self, model: ModelSpec) -> ModelSpec:
        if not (model.timm and model.pretrained) or model.keep_head != "auto":
            return model
        fits = resolve(model, self.shape).fits_published_head(self._class_names)
        keeps = bool(fits) and not model.weights
        if fits is not None and not keeps:
            self._say_once(
                f"{model.timm} gets a new head, as nothing shows that these are its classes in its order. "
                "If they are, set model.keep_head: true."
            )
        return model.model_copy(update={"keep_head": keeps})

    def _note_resolution(self, weights: str) -> None:
        side, default = self.weights[weights].image_side, max(self.shape.image_size)
        if not side:
            self._say_once(
                f"No config says at what resolution {weights} was trained, and it runs at the default of {default} px. "
                "Set data.image_size to choose."
            )
        elif side != default:
            self._say_once(
                f"{weights} was trained at {side} px, and runs at the default of {default} px, which can cost it much "
                f"of its accuracy. Set data.image_size: {side}, or {default} to keep that."
            )

    def recorded(self, record: TrialRecord) -> Candidate:
        try:
            model = recorded_model(record.model)
        except InvalidSettings as error:  # as for a block that only a notebook registered
            raise InputError(f"trial {record.trial} needs code that is not under `plugins`: {error}") from None
        return self._assemble(record.factors, model, TrainSpec(**record.train), resolve(model, self.shape))

    def at(self, point: Point) -> Candidate | Rejection:
        return self._at(tuple(point[dimension.name] for dimension in self.study.space.dimensions))

    def missed_budget(self, model: HasCosts) -> tuple[str, str] | None:
        """The key of a limit that the model breaks, and how."""
        search = self.study.spec.search
        if search and search.max_flops and model.flops > search.max_flops:
            return "search.max_flops", "more FLOPs than the budget"
        if search and search.min_flops and model.flops < search.min_flops:
            return "search.min_flops", "fewer FLOPs than the least asked for"
        if search and search.max_params and model.params > search.max_params:
            return "search.max_params", "more parameters than the budget"
        return None

    def _at_levels(self, levels: tuple[Any, ...]) -> Candidate | Rejection:
        space = self.study.space
        try:
            found = self.candidate(space.values({d.name: v for d, v in zip(space.dimensions, levels, strict=True)}))
        except InvalidSettings as error:
            return Rejection(*error.problems[0])
        return Rejection(*missed, found) if (missed := self.missed_budget(found)) else found

    def _assemble(
        self, factors: dict[str, Any], model: ModelSpec, train: TrainSpec, architecture: Architecture
    ) -> Candidate:
        counts = architecture.count()
        if counts.params > MAX_PARAMS:
            raise InvalidSettings([("model", f"{counts.params:,} parameters; the limit is {MAX_PARAMS:,}")])
        if counts.batch_norm and train.batch_size == 1:
            raise InvalidSettings([("train.batch_size", "a model with BatchNorm needs batches of 2 images or more")])
        if counts.random_in_eval:
            key = "model" if model.family == WINDOWED else f"model.{model.family}"
            raise InvalidSettings([(key, counts.random_in_eval)])
        if counts.uncounted:
            self._say_once(uncounted_warning(counts.uncounted))
        weights = model.weights or architecture.published_weights()
        if weights and (fault := self._weights_fault(weights, architecture)):
            raise InvalidSettings([("model.weights" if model.weights else "model.pretrained", fault)])
        # The record says what these two came to, so that no worker and no export has to read a config.
        setting = model.normalise
        if setting == "auto" and model.pretrained and not weights:  # a factory that loads its own
            setting = architecture.own_normalisation() or "imagenet"
            if setting == "imagenet":
                self._say_once(f"{model.factory} gets ImageNet's normalisation. Set model.normalise to choose.")
        model = model.model_copy(update={"weights": weights, "normalise": self._normalisation(setting, weights)})
        digest = self.weights[weights].digest if weights else None
        teacher = self._teacher_digest(train.teacher, train.teacher_factory) if train.teacher else None
        return Candidate(factors, model, train, architecture, counts, digest, self._stored_keys, teacher, self.dataset)

    def _teacher_digest(self, name: str, factory: str | None) -> str:
        """An export chooses no code to run: the study must name its factory."""
        teacher = self._load_teacher(name)
        if not factory and (needed := teacher.config.model.get("factory")) and needed not in self.study.factories:
            why = f"{name} is built by {needed}, and no code is run unasked; name that code in train.teacher_factory"
            raise InvalidSettings([("train.teacher", why)])
        return teacher.digest

    def _load_teacher(self, name: str) -> Teacher:
        if name not in self.teachers:
            try:
                teacher = Teacher.read(absolute_path(self.study.folder, name))
                teacher.require_fit(self.shape, self._class_names)
            except InputError as error:
                places = [place for place, value in self.study.values_of("train.teacher") if value == name]
                raise self.study.document.error([(next(iter(places), "train.teacher"), str(error))]) from error
            self.teachers[name] = teacher
        return self.teachers[name]

    def _normalisation(self, setting: Any, weights: str | None) -> Any:
        """`data`, or a mean and a deviation for each channel."""
        if setting == "auto" and weights and not self.weights[weights].normalisation:
            self._say_once(
                f"No config says how the images of {weights} were normalised, so this data's statistics are used. "
                "Set model.normalise to choose."
            )
        if setting == "auto":
            setting = (weights and self.weights[weights].normalisation) or "data"
        statistics = IMAGENET if setting == "imagenet" else setting
        return "data" if setting == "data" else for_channels(statistics, self.shape.channels)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            notify(text)

    def load_weights(self, name: str) -> PretrainedWeights:
        if name not in self.weights:
            try:
                self.weights[name] = PretrainedWeights.read(self.study.weights_source(name), self.study.spec.model.ema)
            except InputError as error:
                places = [place for place, value in self.study.values_of("model.weights") if value == name]
                raise self.study.document.error([(next(iter(places), "model.pretrained"), str(error))]) from error
        return self.weights[name]

    def load_all_weights(self) -> None:
        """Also those that only a later point of a search would ask for: workers get them all at the start."""
        levels = {dimension.name: dimension.levels for dimension in self.study.space.dimensions}
        for name in filter(None, levels.get("model.weights", ())):
            self.load_weights(name)
        for name in filter(None, levels.get("train.teacher", ())):
            self._load_teacher(name)
        switched_on = {"model.pretrained": True} if True in levels.get("model.pretrained", ()) else {}
        for _, name in self.study.values_of("model.timm") if self.study.spec.search else ():
            with suppress(InvalidSettings):  # its points are left out
                model, _ = self.study.configure({"model.timm": name} | switched_on)
                if not model.weights and (published := resolve(model, self.shape).published_weights()):
                    self.load_weights(published)

    def _find_weights_fault(self, name: str, architecture: Architecture) -> str | None:
        weights = self.load_weights(name)
        try:
            architecture.require_fit(weights)
        except InputError as error:
            return str(error)
        return None
