"""`ablate figure`: the front, an ablation's forest, or its scores against a condition, as a file for a paper."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.commands.results import read_run
from ablate.console import show
from ablate.errors import InputError, suggest
from ablate.formatting import SEEN_IN_TRAINING, setting, short_names
from ablate.report.privacy import without_paths
from ablate.report.widths import inches
from ablate.store.files import write_atomically
from ablate.store.folder import Snapshot

if TYPE_CHECKING:
    from ablate.report.figures.scaling import Scaling
    from ablate.report.figures.scatter import PlottedModel, Scatter


def _named_runs(paths: Sequence[Path], names: Sequence[str]) -> dict[str, Snapshot]:
    """Under their folders' names, with as many parent folders as tell them apart."""
    folders = [path.expanduser().resolve() for path in paths]
    if len(set(folders)) < len(folders):
        raise InputError("the same run is given twice")
    if names and not len(names) == len(set(names)) == len(paths):
        raise InputError(f"give one --name for each of the {len(paths)} runs, and no two the same")
    names = names or [folder.name for folder in folders]
    if len(set(names)) < len(folders):
        names = [folder.relative_to(os.path.commonpath(folders)).as_posix() for folder in folders]
    return {name: without_paths(read_run(path)) for name, path in zip(names, paths, strict=True)}


def _labelled_by(scatter: "Scatter", label: str) -> "Scatter":
    keys = short_names(list(dict.fromkeys(key for point in scatter.points for key in point.model.factors)))
    known = {name: key for key, name in keys.items()} | {key: key for key in keys}
    asked = [] if label == "none" else [name.strip() for name in label.split(",")]
    if unknown := [name for name in asked if name not in known]:
        raise InputError(
            f"--label {unknown[0]}: the study varies no such factor; {suggest(unknown[0], [*keys.values(), 'none'])}"
        )

    def text(point: "PlottedModel") -> str:
        if not (point.label and asked):
            return ""
        values = [point.model.factors.get(known[name]) for name in asked]
        return ", ".join(setting(value) for value in values if value is not None) or point.label

    return replace(scatter, points=[replace(point, label=text(point)) for point in scatter.points])


def _scaling(runs: dict[str, Snapshot], cost: str | None, split: str) -> "Scaling":
    from ablate.analysis.conditions import size_key, variants
    from ablate.analysis.costs import cost_named
    from ablate.report.figures.paper import results_to_draw
    from ablate.report.figures.scaling import scaling_of

    (run, snapshot), *others = runs.items()
    if others:
        raise InputError("--kind scaling draws one run")
    if not variants(snapshot.manifest):
        raise InputError(f"{run} has no conditions to draw against. They are the keys of `space` beside named arms.")
    if cost and not size_key(snapshot.manifest):
        raise InputError(f"--cost {cost}: no condition of {run} changes the models' size")
    if not (
        scaling := scaling_of(snapshot.manifest, results_to_draw(run, snapshot, split), cost_named(snapshot, cost))
    ):
        raise InputError("there is nothing to draw: no model has a score and this cost")
    return scaling


def write_figure(
    paths: Sequence[Path],
    out: Path,
    *,
    kind: str | None,
    cost: str | None,
    width: str,
    height: str | None,
    label: str | None,
    names: Sequence[str],
    split: str = "val",
) -> None:
    if (format := out.suffix.lower().lstrip(".")) not in ("pdf", "svg", "png") or out.is_dir():
        raise InputError(f"--out {out}: expected a file that ends in .pdf, .svg or .png")
    size = inches("--width", width), inches("--height", height) if height else None
    runs = _named_runs(paths, names)
    searches = [name for name, snapshot in runs.items() if snapshot.manifest.kind == "search"]
    kind = kind or ("front" if searches or cost or label else "forest")
    if kind == "forest" and searches:
        raise InputError(f"{searches[0]} is a search, and only an ablation has a forest")
    if kind == "forest" and (cost or label):
        raise InputError("--cost and --label are for the front; a forest has neither")
    if kind == "scaling" and label:
        raise InputError("--label is for the front; a figure of scaling names its arms in the legend")
    if kind == "front" and split == "test":
        raise InputError("--split test is for an ablation's forest; a front is always drawn from validation scores")
    if seen := [name for name, snapshot in runs.items() if snapshot.manifest.trained_on_val]:
        raise InputError(f"{seen[0]} has no score to draw. {SEEN_IN_TRAINING}")
    from ablate.report.figures import paper, paper_scaling
    from ablate.report.figures.scatter import scatter_of

    with paper.paper_style():
        if kind == "forest":
            figure = paper.forest_figure(runs, *size, split)
        elif kind == "scaling":
            figure = paper_scaling.scaling_figure(_scaling(runs, cost, split), *size)
        else:
            scatter = scatter_of(runs, cost)
            figure = paper.front_figure(_labelled_by(scatter, label) if label else scatter, *size)
        write_atomically(out.expanduser(), paper.encoded(figure, format))
    show(str(out))
