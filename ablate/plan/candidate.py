"""One model with its recipe: resolved, costed and named by what it computes."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ablate.models.windowed.cost import Cost
from ablate.models.windowed.specs import Architecture, Stage
from ablate.registry import BLOCKS, SHIFTS
from ablate.store.records import Phase, StageSummary, TrialRecord
from ablate.study.model import ModelSpec
from ablate.study.train import TrainSpec


@dataclass(frozen=True, eq=False)
class Candidate:
    factors: dict[str, Any]
    model: ModelSpec
    train: TrainSpec
    architecture: Architecture
    cost: Cost
    weights_digest: str | None = None

    @cached_property
    def key(self) -> str:
        return self._digest(self.architecture)

    @cached_property
    def function_key(self) -> str:
        """The same for models that differ only in how they get one result, as `pad` and `mask` do."""
        return self._digest(self.function)

    @property
    def function(self) -> Architecture:
        """What the model computes, whatever the recipe."""
        return replace(self.architecture, stages=tuple(map(_plainest, self.architecture.stages)))

    def _digest(self, architecture: Architecture) -> str:
        parts = [architecture, self.train.model_dump(), self.weights_digest]
        text = json.dumps(
            parts, sort_keys=True, default=lambda part: dict(part) if hasattr(part, "keys") else vars(part)
        )
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def stages(self) -> list[StageSummary]:
        return [_summary(stage) for stage in self.architecture.stages]

    @property
    def label(self) -> str:
        stages = self.stages
        parts = ["+".join(dict.fromkeys(stage.block for stage in stages))]
        parts += ["+".join(dict.fromkeys(stage.shift for stage in stages if stage.shift != "none"))]
        parts += [f"c{stages[0].width}", f"d{'.'.join(str(stage.depth) for stage in stages)}"]
        parts += [f"w{max(stages[0].window)}"] if stages[0].window else []
        return "-".join(filter(None, parts))

    def record(self, trial: int, seed: int, phase: Phase = "main", **fields: Any) -> TrialRecord:
        return TrialRecord(
            trial=trial,
            phase=phase,
            name=f"{trial:03d}-{self.label}",
            key=self.key,
            function_key=self.function_key,
            seed=seed,
            factors=self.factors,
            model=self.model.model_dump(mode="json"),
            train=self.train.model_dump(mode="json"),
            stages=self.stages,
            flops=self.cost.flops,
            params=self.cost.params,
            **fields,
        )


def _plainest(stage: Stage) -> Stage:
    """A mixer is bound to heed `allowed`; a plugin's whole block may read the shift in a way of its own."""
    twin = SHIFTS[stage.spec.shift].same_function_as
    entry = BLOCKS[stage.spec.block]
    return (
        replace(stage, spec=replace(stage.spec, shift=twin)) if twin and (entry.built_in or entry.is_mixer) else stage
    )


def _summary(stage: Stage) -> StageSummary:
    spec, ignores = stage.spec, BLOCKS[stage.spec.block].ignores
    return StageSummary(
        block=spec.block,
        depth=stage.depth,
        width=spec.width,
        map_size=spec.map_size,
        heads=None if "heads" in ignores else spec.heads,
        window=None if "window_size" in ignores else spec.window,
        shift=spec.shift,
        mlp_ratio=None if "mlp_ratio" in ignores else spec.mlp_width / spec.width,
    )
