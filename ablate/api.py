"""Running and reading studies from Python."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.errors import InputError
from ablate.plan.loading import study_for_run
from ablate.store.folder import RunFolder
from ablate.study.data import GIVEN_IN_PYTHON, DataSpec
from ablate.study.reading import StudyInput

if TYPE_CHECKING:
    import optuna
    import pandas as pd
    import plotly.graph_objects as go

    from ablate.execution.executor import Executor


class Run:
    """The results in a run folder, as they were when it was loaded. Reading them needs neither Ray nor torch.

    `load_run` and `run_study` return one. To see trials that have ended since, load the run again.

    Args:
        path: The run folder.

    Attributes:
        path: The run folder, as an absolute path.
        snapshot: Its manifest and its trials' records, from which the tables and figures are derived.

    Raises:
        InputError: The folder is not a run, its run.json is damaged, or a newer release wrote it.
    """

    def __init__(self, path: str | Path) -> None:
        folder = RunFolder(path)
        self.path, self.snapshot = folder.path, folder.read()

    def __repr__(self) -> str:
        return f"<Run {self.snapshot.manifest.name!r} with {len(self.trials)} trials in {self.path}>"

    @cached_property
    def trials(self) -> "pd.DataFrame":
        """The study's trials, as in trials.csv. Tuning and confirmation trials are left out.

        Returns:
            One row per trial, with its `status`, `score`, `accuracy` and costs, and a column for each factor.
        """
        from ablate.analysis.frames import trials_frame

        return trials_frame(self.snapshot)

    @cached_property
    def front(self) -> "pd.DataFrame":
        """The Pareto front of the score against the study's cost, which is FLOPs unless `search.cost` names another.

        Returns:
            The rows of `trials` that are on the front, the cheapest first.
        """
        from ablate.analysis.frames import front_frame

        return front_frame(self.snapshot)

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The values that `ablate table` prints, with those of any confirmation.

        Returns:
            One row per model on a search's front, or per arm of an ablation with its verdict.
        """
        import pandas as pd

        from ablate.report.tables.result import result_table

        return pd.DataFrame(result_table(self.snapshot).values)

    def predictions(self, trial: int, split: str = "val") -> "pd.DataFrame":
        """What a trial predicted for each image.

        Args:
            trial: The number of a complete trial.
            split: `val`; or for a trial of `ablate confirm`, `test` or the name of one of `data.tests`.

        Returns:
            One row per image: its `path`, `label` and `predicted` as class names, `correct`, and the `probability` of
            the predicted class. Where they apply, also its `group`, its `fold`, and `probability_<class>`.

        Raises:
            InputError: There is no such complete trial, or it has no stored predictions for that split.
        """
        from ablate.analysis.classes import predictions_frame

        return predictions_frame(self.snapshot, trial, split)

    def evaluate(self, source: str | Path, trials: Sequence[int] = (), device: str | None = None) -> "pd.DataFrame":
        """Score the stored weights on other labelled images, as `ablate evaluate` does. The run is not changed.

        Args:
            source: The images, as for `data.source`.
            trials: The trials to score. By default a search's front, or every arm of an ablation.
            device: `cpu`, `cuda` or `cuda:N`. By default a GPU if there is one.

        Returns:
            One row per model or arm, with its score and interval.
        """
        import pandas as pd

        from ablate.commands.evaluate import evaluation

        return pd.DataFrame(evaluation(self.path, str(source), trials, (), device, trust_code=True).values)

    @cached_property
    def figures(self) -> "dict[str, go.Figure]":
        """The figures of the report, to show or restyle in a notebook.

        Returns:
            Plotly figures by name, such as `pareto`.
        """
        from ablate.report.notebook import figures

        return figures(self.snapshot)

    @cached_property
    def optuna_study(self) -> "optuna.Study":
        """The trials that have ended, for Optuna's own plots and importances.

        Returns:
            An in-memory study whose parameters are the factors, and whose values are the score and the study's cost.
            A trial that did not complete counts as pruned.
        """
        from ablate.samplers.optuna_view import optuna_study

        return optuna_study(self.snapshot)


def load_run(path: str | Path) -> Run:
    """Read a run folder, finished or not.

    >>> load_run("runs/swin_mlp").front[["flops", "accuracy"]]

    Args:
        path: The run folder.

    Returns:
        The run as it is now. Nothing in the folder is changed.

    Raises:
        InputError: The folder is not a run, its run.json is damaged, or a newer release wrote it.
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
    same_model: bool = False,
) -> Run:
    """Run, resume or extend a study, as `ablate run` does.

    >>> run_study("study.yaml", overrides=["train.epochs=8"]).table

    Args:
        study: The path of a study file, or its sections as a mapping.
        out: The run folder. By default `runs/<name>`.
        overrides: Strings of the form `KEY=VALUE`, as for `--set`.
        address: A Ray cluster to join, as `HOST:PORT` or `auto`.
        retry_failed: Try failed trials again.
        in_process: Train in this process, by default one trial at a time, with no Ray: for a debugger or a profiler.
        datasets: PyTorch `Dataset`s by split (`train`, and perhaps `val` and `test`), in place of `data.source`.
        same_model: Vouch that your edits to the model's code since its trials leave it as it was.

    Returns:
        The run, once it has ended.

    Raises:
        InputError: The study is invalid, or its trials could not be compared with those already in `out`.
        AblateError: The run started and gave no result, as when no trial completed.
    """
    if datasets is not None:
        overrides = [*overrides, f"data.source={DataSpec().source}", f"data.factory={GIVEN_IN_PYTHON}"]
    loaded, folder = study_for_run(study, overrides, out)  # first, so that a bad file is refused before torch loads
    executor = executor_maker(address, in_process)()
    # A run that exists may be done already, and need no Ray. Latencies must be measured on a quiet machine.
    waits = folder.is_run() or (loaded.spec.search and loaded.spec.search.is_timed)
    with nullcontext() if waits else executor.warming_up(loaded.spec.resources):
        from ablate.execution.run import run_into  # torch loads while Ray starts

        run_into(loaded, folder, executor, write_report, retry_failed, datasets, same_model)
    return Run(folder.path)


def executor_maker(address: str | None, in_process: bool) -> "Callable[[], Executor]":
    """The options are checked now. Ray or torch loads only when the result is called."""
    if in_process and address:
        raise InputError("a run in this process joins no cluster; give --in-process or --address, not both")

    def make() -> "Executor":
        if in_process:
            from ablate.execution.workers.inline import InlineExecutor

            return InlineExecutor()
        from ablate.execution.ray.executor import RayExecutor

        return RayExecutor(address)

    return make


def write_report(folder: RunFolder) -> Path:
    from ablate.report.page import document  # only now, so that even a broken Plotly stops no training

    return document.write_report(folder)
