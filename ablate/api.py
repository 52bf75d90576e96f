"""Running and reading studies from Python."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.plan.loading import study_for_run
from ablate.store.folder import RunFolder
from ablate.study.data import GIVEN_IN_PYTHON, DataSpec
from ablate.study.reading import StudyInput

if TYPE_CHECKING:
    import optuna
    import pandas as pd
    import plotly.graph_objects as go


class Run:
    """A run folder as it was when it was loaded. Reading it needs neither Ray nor torch."""

    def __init__(self, path: str | Path) -> None:
        folder = RunFolder(path)
        self.path, self.snapshot = folder.path, folder.read()

    def __repr__(self) -> str:
        return f"<Run {self.snapshot.manifest.name!r} with {len(self.trials)} trials in {self.path}>"

    @cached_property
    def trials(self) -> "pd.DataFrame":
        """One row per trial, as in trials.csv."""
        from ablate.analysis.frames import trials_frame

        return trials_frame(self.snapshot)

    @cached_property
    def front(self) -> "pd.DataFrame":
        """The trials on the front, by rising FLOPs."""
        from ablate.analysis.frames import front_frame

        return front_frame(self.snapshot)

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The figures of `ablate table`: the front, or an ablation's arms and verdicts, with any confirmation."""
        import pandas as pd

        from ablate.analysis.tables import result_table

        return pd.DataFrame(result_table(self.snapshot).values)

    def predictions(self, trial: int, split: str = "val") -> "pd.DataFrame":
        """One row per image, in the same order for every trial of the run.

        Args:
            trial: The number of a complete trial.
            split: `val`, or `test` for a trial of `ablate confirm`.

        Returns:
            `label` and `predicted` as class names, `correct`, the `probability` of the predicted class, and `group`
            where the data has groups.
        """
        from ablate.analysis.classes import predictions_frame

        return predictions_frame(self.snapshot, trial, split)

    @cached_property
    def figures(self) -> "dict[str, go.Figure]":
        """The report's Plotly figures, by name."""
        from ablate.report.figures import figures

        return figures(self.snapshot)

    @cached_property
    def optuna_study(self) -> "optuna.Study":
        """An in-memory study with the values (score, FLOPs), for Optuna's own plots and importances."""
        from ablate.samplers.optuna_view import optuna_study

        return optuna_study(self.snapshot)


def load_run(path: str | Path) -> Run:
    """Read a run folder, finished or not.

    >>> load_run("runs/swin_mlp").front[["flops", "accuracy"]]
    """
    return Run(path)


def run_study(
    study: StudyInput,
    out: str | Path | None = None,
    *,
    overrides: Sequence[str] = (),
    address: str | None = None,
    retry_failed: bool = False,
    in_process: bool = False,
    datasets: Mapping[str, Any] | None = None,
) -> Run:
    """Run, resume or extend a study.

    Args:
        study: The path of a study file, or its sections as a mapping.
        out: The run folder. By default `runs/<name>`.
        overrides: Strings of the form `KEY=VALUE`, as for `--set`.
        address: A Ray cluster to join, as `HOST:PORT` or `auto`.
        retry_failed: Try failed trials again.
        in_process: Train one trial at a time in this process, with no Ray: for a debugger or a profiler.
        datasets: PyTorch `Dataset`s by split (`train`, and perhaps `val` and `test`), in place of `data.source`.
    """
    if datasets is not None:
        overrides = [*overrides, f"data.source={DataSpec().source}", f"data.factory={GIVEN_IN_PYTHON}"]
    loaded, folder = study_for_run(study, overrides, out)  # first, so that a bad file is refused before torch loads
    from ablate.execution.runner import make_executor, run

    run(loaded, folder, make_executor(address, in_process), write_report, retry_failed, datasets)
    return Run(folder.path)


def write_report(folder: RunFolder) -> Path:
    from ablate.report import page  # only now, so that even a broken Plotly stops no training

    return page.write_report(folder)
