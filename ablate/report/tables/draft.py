"""A run's table while its columns and notes are still being added."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ablate.analysis.costs import Cost, Counted
from ablate.formatting import quantity
from ablate.report.tables.table import Column, Note


@dataclass
class Draft:
    title: str
    keys: list[str]  # of each row's model; empty for an arm that is still being tuned
    columns: list[Column]
    values: list[dict[str, Any]]  # the rows again, unrounded
    notes: list[Note | str]


def cost_columns(models: Sequence[Counted], latency: Cost | None) -> list[Column]:
    return [
        Column("FLOPs", [quantity(model.flops) for model in models]),
        Column("Params", [quantity(model.params) for model in models]),
        *([Column("Latency", [latency.text(latency.of(model)) for model in models])] if latency else []),
    ]
