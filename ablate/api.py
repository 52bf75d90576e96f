"""Running and reading studies from Python."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ablate.store.folder import RunFolder
from ablate.study.study import StudyInput, load_study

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
        from ablate.analysis.trials import trials_frame

        return trials_frame(self.snapshot)

    @cached_property
    def front(self) -> "pd.DataFrame":
        """The trials on the front, by rising FLOPs."""
        from ablate.analysis.trials import front_frame

        return front_frame(self.snapshot)

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The figures of `ablate table`: the front, or an ablation's arms and verdicts, with any confirmation."""
        import pandas as pd

        from ablate.analysis.tables import result_table

        return pd.DataFrame(result_table(self.snapshot).values)

    @cached_property
    def figures(self) -> "dict[str, go.Figure]":
        """The report's Plotly figures, by name."""
        from ablate.report.figures import figures

        return figures(self.snapshot)

    @cached_property
    def optuna_study(self) -> "optuna.Study":
        """An in-memory study with the values (accuracy, FLOPs), for Optuna's own plots and importances."""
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
) -> Run:
    """Run, resume or extend a study, given as a path or a mapping. `overrides` are `KEY=VALUE`, as for --set."""
    loaded = load_study(study, overrides)  # first, so that a bad file is refused before torch and Ray load
    folder = RunFolder(loaded.default_out if out is None else out)
    from ablate.execution.runner import run
    from ablate.report.page import write_report

    run(loaded, folder, write_report, address, retry_failed)
    return Run(folder.path)
