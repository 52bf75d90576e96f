"""Running and reading studies from Python."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ablate.errors import InputError
from ablate.plan.loading import study_for_run
from ablate.store.folder import RunFolder
from ablate.study.data import GIVEN_IN_PYTHON, DataSpec
from ablate.study.reading import Overrides, StudyInput, as_assignments
from ablate.study.sections import MAX_SEEDS

if TYPE_CHECKING:
    import optuna
    import pandas as pd
    import plotly.graph_objects as go

    from ablate.execution.executor import Executor

DATA_FROM_PYTHON = (f"data.source={DataSpec().source}", f"data.factory={GIVEN_IN_PYTHON}")


class Run:
    """The results in a run folder, as they were when it was loaded. Reading them needs neither Ray nor torch.

    `load_run` and `run_study` return one. To see trials that have ended since, load the run again. Its methods
    do what the commands of their names do. They raise `AblateError` where those fail, and print nothing on stdout.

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
        self._datasets: Mapping[str, Any] | None = None  # those that `run_study` was given

    def _reload(self) -> None:
        for name, member in vars(Run).items():
            if isinstance(member, cached_property):
                vars(self).pop(name, None)
        self.snapshot = RunFolder(self.path).read()

    def _with_data(
        self, overrides: Overrides, datasets: Mapping[str, Any] | None
    ) -> tuple[list[str], Mapping[str, Any] | None]:
        """The assignments and the data sets for training again."""
        assignments = as_assignments(overrides)
        if datasets is None:
            return assignments, self._datasets
        if self.snapshot.manifest.study["data"].get("factory") != GIVEN_IN_PYTHON:
            assignments += DATA_FROM_PYTHON
        return assignments, datasets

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

    def evaluate(
        self, source: str | Path, trials: Sequence[int] = (), device: str | None = None, *, overrides: Overrides = ()
    ) -> "pd.DataFrame":
        """Score the stored weights on other labelled images, as `ablate evaluate` does. The run is not changed.

        Args:
            source: The images, as for `data.source`.
            trials: The trials to score. By default a search's front, or every arm of an ablation.
            device: `cpu`, `cuda` or `cuda:N`. By default a GPU if there is one.
            overrides: Keys of `data` that say how to read the source, as for `run_study`.

        Returns:
            One row per model or arm, with its score and interval.
        """
        import pandas as pd

        from ablate.commands.evaluate import evaluation

        table = evaluation(self.path, str(source), _trials(trials), as_assignments(overrides), device, trust_code=True)
        return pd.DataFrame(table.values)

    def confirm(
        self,
        *,
        seeds: int = 5,
        trials: Sequence[int] = (),
        overrides: Overrides = (),
        address: str | None = None,
        in_process: bool = False,
        datasets: Mapping[str, Any] | None = None,
        same_model: bool = False,
    ) -> "Run":
        """Retrain the front, or an ablation's arms, on fresh seeds, and score the test split.

        >>> run.confirm(seeds=3).table

        Args:
            seeds: Fresh seeds for each model.
            trials: Only these trials, or their arms.
            overrides: Changes to `resources`, `logging` or where the data lies, as for `run_study`.
            address: A Ray cluster to join, as `HOST:PORT` or `auto`.
            in_process: Train in this process, with no Ray.
            datasets: Those that were given to `run_study`. The run that it returned has them already.
            same_model: Vouch that your edits to the model's code since its trials leave it as it was.

        Returns:
            This run, read again, so that its table has the confirmation.
        """
        from ablate.commands.confirm import confirm_run

        seeds, make_executor = _whole("seeds", seeds, 1, MAX_SEEDS), executor_maker(address, in_process)
        assignments, datasets = self._with_data(overrides, datasets)
        confirm_run(self.path, seeds, _trials(trials), assignments, make_executor, write_report, same_model, datasets)
        self._reload()
        return self

    def latency(
        self, *, batch_size: int = 1, threads: int = 1, device: str | None = None, runtime: str | None = None
    ) -> "pd.DataFrame":
        """Time each complete model on this machine, and add the result to the run, which is then read again.

        Args:
            batch_size: Images in each call.
            threads: CPU threads.
            device: `cpu`, `cuda` or `cuda:N`. By default a GPU if there is one and the runtime is `torch`.
            runtime: `torch`, or `onnx` for the exported file in onnxruntime. By default the search's, or else `torch`.

        Returns:
            One row per model, with its `trial`, `median_ms`, `p95_ms` and `images_per_second`, and the conditions.
        """
        import pandas as pd

        from ablate.commands.latency import measure_run

        batch_size, threads = _whole("batch_size", batch_size, 1, 65_536), _whole("threads", threads, 1, 1024)
        rows = measure_run(self.path, batch_size, threads, device, runtime).rows
        self._reload()
        return pd.DataFrame(rows)

    def export(
        self,
        out: str | Path,
        *,
        trial: int | None = None,
        max_flops: str | float | None = None,
        max_params: str | float | None = None,
        max_latency: str | float | None = None,
        onnx: bool = False,
        same_model: bool = False,
    ) -> Path:
        """Write out the best complete model that fits.

        >>> load_model(run.export("model", max_flops="3M"))

        Args:
            out: A new or empty folder.
            trial: This trial, and not the best. A run of several data sets needs it.
            max_flops: A budget, as a number or as in `"3M"`.
            max_params: A budget, as a number or as in `"50k"`.
            max_latency: A budget in milliseconds, or as in `"800us"`, by the search's latency or else the newest.
            onnx: Add `model.onnx`, checked in onnxruntime.
            same_model: Vouch that your edits to the model's code since its trials leave it as it was.

        Returns:
            The folder, as an absolute path.
        """
        from ablate.commands.export import export_run

        budgets = {"flops": max_flops, "params": max_params, "latency": max_latency}
        return export_run(self.path, Path(out), _trial(trial), budgets, onnx, same_model).absolute()

    def retrain(
        self,
        out: str | Path,
        *,
        trial: int | None = None,
        max_flops: str | float | None = None,
        max_params: str | float | None = None,
        max_latency: str | float | None = None,
        overrides: Overrides = (),
        all_data: bool = False,
        onnx: bool = False,
        address: str | None = None,
        in_process: bool = False,
        datasets: Mapping[str, Any] | None = None,
        same_model: bool = False,
    ) -> "Run":
        """Train the model that `export` would choose for three times as long, and export it.

        >>> load_model(run.retrain("final", overrides={"train.epochs": 40}).path)

        Args:
            out: The folder for the new run and its export. Given again, it resumes.
            trial: This trial, and not the best. A run of several data sets needs it.
            max_flops: A budget, as a number or as in `"3M"`.
            max_params: A budget, as a number or as in `"50k"`.
            max_latency: A budget in milliseconds, or as in `"800us"`, by the search's latency or else the newest.
            overrides: Changes to the trial's settings, as for `run_study`.
            all_data: Train on the validation split too.
            onnx: Add `model.onnx`. A model that cannot be written so is refused before it trains.
            address: A Ray cluster to join, as `HOST:PORT` or `auto`.
            in_process: Train in this process, with no Ray.
            datasets: Those that were given to `run_study`. The run that it returned has them already.
            same_model: Vouch that your edits to the model's code since its trials leave it as it was.

        Returns:
            The new run, of one trial. Its `path` is also the export.
        """
        from ablate.commands.retrain import retrain

        assignments, datasets = self._with_data(overrides, datasets)
        folder = retrain(
            self.path,
            Path(out),
            trial=_trial(trial),
            budgets={"flops": max_flops, "params": max_params, "latency": max_latency},
            assignments=assignments,
            all_data=all_data,
            onnx=onnx,
            make_executor=executor_maker(address, in_process),
            write_report=write_report,
            same_model=same_model,
            datasets=datasets,
        )
        return _run_with(folder, datasets)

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


def _whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """What the command line checks of an option. NumPy's integers pass, as a table gives them."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        bounds = f"from {least} to {most:,}" if most < math.inf else f"of at least {least}"
        raise InputError(f"{name}={value!r}: expected a whole number {bounds}")
    return int(value)


def _trial(trial: int | None) -> int | None:
    return None if trial is None else _whole("trial", trial, 0)


def _trials(trials: Sequence[int]) -> list[int]:
    return [_whole("trials", trial, 0) for trial in (trials if isinstance(trials, Iterable) else [trials])]


def _run_with(path: Path, datasets: Mapping[str, Any] | None) -> Run:
    run = Run(path)
    run._datasets = datasets
    return run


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
    overrides: Overrides = (),
    address: str | None = None,
    retry_failed: bool = False,
    in_process: bool = False,
    datasets: Mapping[str, Any] | None = None,
    same_model: bool = False,
) -> Run:
    """Run, resume or extend a study, as `ablate run` does.

    >>> run_study("study.yaml", overrides={"train.epochs": 8}).table

    Args:
        study: The path of a study file, or its sections as a mapping.
        out: The run folder. By default `runs/<name>`.
        overrides: Values by dotted key, or strings of the form `KEY=VALUE`, as for `--set`.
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
    overrides = [*as_assignments(overrides), *(() if datasets is None else DATA_FROM_PYTHON)]
    loaded, folder = study_for_run(study, overrides, out)  # first, so that a bad file is refused before torch loads
    executor = executor_maker(address, in_process)()
    # A run that exists may be done already, and need no Ray. Latencies must be measured on a quiet machine.
    waits = folder.is_run() or (loaded.spec.search and loaded.spec.search.is_timed)
    with nullcontext() if waits else executor.warming_up(loaded.spec.resources):
        from ablate.execution.run import run_into  # torch loads while Ray starts

        run_into(loaded, folder, executor, write_report, retry_failed, datasets, same_model)
    return _run_with(folder.path, datasets)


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
