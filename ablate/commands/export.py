"""`ablate export`: choose a model by budget, and write it out. All that can be is refused before torch loads."""

import math
from collections.abc import Mapping
from pathlib import Path

from ablate.analysis.trials import complete_trial, in_study
from ablate.commands.results import read_run
from ablate.errors import InputError
from ablate.models.export.runtime import require_onnx
from ablate.store.files import PARTIAL_SUFFIX, require_writable
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import TrialRecord
from ablate.study.values import parse_milliseconds, parse_quantity

Budgets = Mapping[str, str | float | None]  # by cost


def _limit(measure: str, text: str | float) -> float:
    try:
        limit = float(parse_milliseconds(text) if measure == "latency" else parse_quantity(text))
    except (ValueError, TypeError):
        limit = math.nan
    if not limit > 0:
        example = "milliseconds, such as 2.5" if measure == "latency" else "a number such as 3000000, 3M or 4.5G"
        raise InputError(f"--max-{measure} {text}: expected {example}")
    return limit


def complete_trials(folder: RunFolder, snapshot: Snapshot) -> list[TrialRecord]:
    if not (records := [record for record in in_study(snapshot) if record.status == "complete"]):
        raise InputError(f"{folder.path} has no complete trial")
    return records


def chosen_trial(folder: RunFolder, trial: int | None, budgets: Budgets) -> tuple[Snapshot, TrialRecord]:
    """The trial that is named, or else the best within the budgets."""
    limits = {measure: _limit(measure, text) for measure, text in budgets.items() if text is not None}
    if trial is not None and limits:
        raise InputError("give --trial or a budget, not both")
    snapshot = read_run(folder.path)
    complete_trials(folder, snapshot)
    if trial is not None:
        return snapshot, complete_trial(snapshot, trial).model_copy(update={"trial": trial})  # of any fold
    from ablate.commands.choosing import choose

    return snapshot, choose(snapshot, limits)


def export_run(
    path: Path, out: Path, trial: int | None, budgets: Budgets, onnx: bool, same_model: bool = False
) -> Path:
    require_writable(out := out.expanduser())
    if out.exists() and (not out.is_dir() or any(file.suffix != PARTIAL_SUFFIX for file in out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder, so it is left alone")
    if onnx:
        require_onnx()
    snapshot, record = chosen_trial(folder := RunFolder(path), trial, budgets)
    from ablate.commands.trained import require_same_code, write_export

    require_same_code(folder, snapshot.manifest, record, same_model)
    write_export(folder, snapshot, record, out, onnx)
    return out
