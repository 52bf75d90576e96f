"""`ablate retrain`: train the chosen model for shipping, as a run of one trial, and export it beside that run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ablate.analysis.formatting import counted
from ablate.commands.export import chosen_trial, write_export
from ablate.commands.trained import complete_trials
from ablate.console import notify
from ablate.errors import InputError
from ablate.execution import runner
from ablate.execution.executor import Executor
from ablate.execution.outputs import WriteReport
from ablate.models.onnx_export import require_onnx
from ablate.plan.loading import study_of_run
from ablate.store.files import require_writable
from ablate.store.folder import RunFolder
from ablate.store.records import Manifest, TrialRecord
from ablate.study.model import FAMILY_KEYS

LONGER = 3  # times the epochs of the trial, unless they are set
MOST_EPOCHS = 10_000
SETTABLE = ("data.", "model.", "train.", "resources.", "logging", "search.seed")


def _sections(manifest: Manifest, record: TrialRecord) -> dict[str, Any]:
    return {
        "name": f"{manifest.name[:180]}-retrained",
        "model": record.model,
        "train": record.train | {"epochs": min(LONGER * record.train["epochs"], MOST_EPOCHS)},
        "search": {"trials": 1, "sampler": "random", "seed": record.seed, "early_stopping": False},
    }


def retrain(
    path: Path,
    out: Path,
    executor: Executor,
    write_report: WriteReport,
    *,
    trial: int | None,
    budgets: Mapping[str, str | None],
    assignments: Sequence[str],
    all_data: bool,
    onnx: bool,
    same_model: bool = False,
) -> None:
    if others := [text for text in assignments if not text.strip().startswith(SETTABLE)]:
        raise InputError(f"--set {others[0]}: retraining can set {', '.join(key.rstrip('.') for key in SETTABLE)}")
    if others := [text for text in assignments if text.partition("=")[0].strip().removeprefix("model.") in FAMILY_KEYS]:
        raise InputError(f"--set {others[0]}: retraining keeps the model's family; train another in a study of its own")
    if onnx:
        require_onnx()
    source, folder = RunFolder(path), RunFolder(out)
    require_writable(folder.path)
    snapshot, record = chosen_trial(source, trial, budgets, same_model)
    sections, old = _sections(snapshot.manifest, record), folder.manifest() if folder.is_run() else None
    if old and (old.name != sections["name"] or old.factors):
        raise InputError(f"{out} is the run of another study, so it is left alone. Choose another --out.")
    assignments = [*assignments, *["data.train_on_val=true"] * all_data]
    study = study_of_run(source, assignments, sections, old.defaults if old else None)
    if (fraction := study.spec.data.fraction) < 1:
        notify(f"The study has data.fraction: {fraction:g}. To train on the rest too, add --set data.fraction=1.")
    data = "training and validation together" if study.spec.data.train_on_val else "the training split"
    length = f"{counted(study.spec.train.epochs, 'epoch')} (it had {record.train['epochs']})"
    notify(f"Retraining trial {record.trial} ({record.name}) for {length}, on {data}.")
    runner.run(study, folder, executor, write_report, retry_failed=True, same_model=same_model)
    result = folder.read()
    write_export(folder, result, complete_trials(folder, result)[0], folder.path, onnx)
