"""`ablate confirm`: what can be refused before torch and Ray load, and then the confirmation."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.analysis.trials import complete_trial
from ablate.commands.export import complete_trials
from ablate.plan.loading import study_to_confirm
from ablate.store.folder import RunFolder

if TYPE_CHECKING:
    from ablate.execution.executor import Executor
    from ablate.execution.outputs import WriteReport


def confirm_run(
    path: Path,
    seeds: int,
    trials: Sequence[int],
    assignments: Sequence[str],
    make_executor: "Callable[[], Executor]",
    write_report: "WriteReport",
    same_model: bool,
    datasets: Mapping[str, Any] | None = None,
) -> None:
    folder = RunFolder(path)
    folder.manifest()  # first, or locking would make the folder
    with folder.locked():
        snapshot = folder.read()
    complete_trials(folder, snapshot)
    for trial in trials:
        complete_trial(snapshot, trial)
    study_to_confirm(folder, assignments)
    from ablate.execution.confirm import confirm_run

    confirm_run(folder, seeds, assignments, make_executor(), write_report, trials, same_model, datasets)
