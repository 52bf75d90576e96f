"""Arguments and exit codes. Each command imports what it needs, so that --help is quick."""

import gc
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ablate.console import notify, show
from ablate.errors import AblateError, Interrupted

app = typer.Typer(
    help="Ablate and search vision architectures: one YAML file in, a Pareto front or a tested comparison out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY.yaml", help="The study file.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.epochs=8.")
]
Address = Annotated[str | None, typer.Option(help="Join this Ray cluster (HOST:PORT or auto), as RAY_ADDRESS does.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder.  [default: runs/<name>]")]
InProcess = Annotated[bool, typer.Option("--in-process", help="Train in this process, with no Ray: for a debugger.")]
SameModel = Annotated[
    bool, typer.Option("--same-model", help="Vouch that your edits to the model's code leave it as it was.")
]
CostName = Annotated[
    str | None, typer.Option("--cost", metavar="COST", help="flops, params or latency.  [default: the study's]")
]
Trial = Annotated[int | None, typer.Option(metavar="N", help="This trial, and not the best.")]
MaxFlops = Annotated[str | None, typer.Option(metavar="X", help="As in 3M or 4.5G.")]
MaxParams = Annotated[str | None, typer.Option(metavar="X", help="As in 50k.")]
MaxLatency = Annotated[str | None, typer.Option(metavar="TIME", help="As in 2ms, by the search or `ablate latency`.")]
Onnx = Annotated[bool, typer.Option("--onnx", help="Add an ONNX file, checked in onnxruntime.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")]
WIDTHS = "column or page of a two-column paper, or a length such as 12cm."

FigureKind = StrEnum("FigureKind", "front forest scaling")
Runtime = StrEnum("Runtime", "torch onnx")
SplitName = StrEnum("SplitName", "val test")
TextFormat = StrEnum("TextFormat", "markdown latex")
TableFormat = StrEnum("TableFormat", "markdown latex csv")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        show(f"ablate {version('ablate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    study: StudyFile,
    out: Out = None,
    overrides: Overrides = None,
    address: Address = None,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="Try failed trials again.")] = False,
    in_process: InProcess = False,
    same_model: SameModel = False,
) -> None:
    """Run a study. The same command again resumes it, or extends it."""
    from ablate.api import run_study

    finished = run_study(
        study,
        out,
        overrides=overrides or (),
        address=address,
        retry_failed=retry_failed,
        in_process=in_process,
        same_model=same_model,
    )
    from ablate.commands.results import show_result

    show_result(finished.path)


@app.command()
def check(
    study: StudyFile,
    out: Out = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    time: Annotated[bool, typer.Option("--time", help="Estimate the duration from a few real steps.")] = False,
) -> None:
    """Validate a study without Ray or training, and show its data, factors and models."""
    from ablate.plan.loading import study_for_run

    loaded, _ = study_for_run(study, overrides or (), out, only_looking=True)
    from ablate.memory import without_garbage_collection

    # Importing torch makes many objects and little garbage, and looking through them takes a fifth of the command.
    with without_garbage_collection():
        from ablate.commands.check import show_check

        gc.freeze()
    show_check(loaded, as_json, time)


@app.command("list")
def list_() -> None:
    """Show the blocks, shifts, presets, samplers, data sources and shipped studies."""
    from ablate.commands.shipped import show_list

    show_list()


@app.command()
def init(name: Annotated[str, typer.Argument(help="One of the studies in `ablate list`.")] = "swin_mlp") -> None:
    """Copy a shipped study into this folder."""
    from ablate.commands.shipped import copy_study

    copy_study(name)


@app.command()
def schema() -> None:
    """Print the study file's JSON Schema, for editors."""
    from ablate.study.study import json_schema

    sys.stdout.write(json_schema())


@app.command()
def report(run: RunPath) -> None:
    """Rewrite a run's report.html and trials.csv from its records."""
    from ablate.commands.results import rewrite

    show(str(rewrite(run)))


@app.command()
def dashboard(
    folder: Annotated[Path, typer.Argument(help="A folder of runs, or one run.")] = Path("runs"),
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8050,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="On loopback, let every user of this machine read the page.")
    ] = False,
) -> None:
    """Serve the report as a live page. It only reads."""
    from ablate.report.server.dashboard import serve

    serve(folder, host, port, no_token)


@app.command()
def table(
    run: RunPath,
    format: Annotated[TableFormat, typer.Option(case_sensitive=False)] = TableFormat.markdown,
    cost: CostName = None,
    baseline: Annotated[str | None, typer.Option(metavar="ARM", help="Compare the other arms with this one.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B", help="Only these, as in arm,accuracy,flops.")] = None,
    caption: Annotated[str | None, typer.Option(metavar="TEXT", help="In place of the title.")] = None,
    label: Annotated[str | None, typer.Option(metavar="KEY", help="LaTeX's label.  [default: tab:<name>]")] = None,
    width: Annotated[
        str | None, typer.Option(metavar="W", help=f"For LaTeX: {WIDTHS}  [default: what it needs]")
    ] = None,
) -> None:
    """Print the front, or the ablation table, for a paper."""
    from ablate.commands.table import table_text

    options = {"cost": cost, "baseline": baseline, "columns": columns, "caption": caption, "label": label}
    sys.stdout.write(table_text(run, format.value, **options, width=width))


@app.command()
def figure(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="One run folder, or several to draw together.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .pdf, .svg or .png.")],
    kind: Annotated[
        FigureKind | None, typer.Option(case_sensitive=False, help="[default: forest for ablations, or else front]")
    ] = None,
    cost: CostName = None,
    width: Annotated[str, typer.Option(metavar="W", help=WIDTHS)] = "column",
    height: Annotated[str | None, typer.Option(metavar="H", help="As in 6cm.  [default: what it needs]")] = None,
    label: Annotated[
        str | None, typer.Option(metavar="A,B", help="Label points by these factors, or none.  [default: trial or arm]")
    ] = None,
    names: Annotated[
        list[str] | None, typer.Option("--name", metavar="TEXT", help="A run's name in the figure. Give one for each.")
    ] = None,
    split: Annotated[
        SplitName, typer.Option(case_sensitive=False, help="test draws what `confirm` found.")
    ] = SplitName.val,
) -> None:
    """Draw the front, an ablation's forest, or its scores against a condition, for a paper."""
    from ablate.commands.figure import write_figure

    write_figure(
        runs, out, kind=kind, cost=cost, width=width, height=height, label=label, names=names or (), split=split
    )


@app.command()
def confirm(
    run: RunPath,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Fresh seeds for each model.")] = 5,
    trials: Annotated[
        list[int] | None, typer.Option("--trial", metavar="N", help="Only this trial, or its arm. Repeat it for more.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change `resources`, `logging` or where the data lies, as in data.source=moved/.",
        ),
    ] = None,
    address: Address = None,
    in_process: InProcess = False,
    same_model: SameModel = False,
) -> None:
    """Retrain the front, or an ablation's arms, on fresh seeds, and score the test split."""
    from ablate.api import executor_maker, write_report
    from ablate.commands.confirm import confirm_run
    from ablate.commands.results import show_result

    confirm_run(
        run, seeds, trials or (), overrides or (), executor_maker(address, in_process), write_report, same_model
    )
    show_result(run)


@app.command()
def latency(
    run: RunPath,
    batch_size: Annotated[int, typer.Option(min=1, max=65536)] = 1,
    threads: Annotated[int, typer.Option(min=1, max=1024, help="CPU threads.")] = 1,
    device: Device = None,
    runtime: Annotated[
        Runtime | None,
        typer.Option(case_sensitive=False, help="onnx times the exported file.  [default: the search's, or torch]"),
    ] = None,
) -> None:
    """Time each complete model on this device, and add the result to the run."""
    from ablate.commands.latency import measure_run, show_measurement

    show_measurement(measure_run(run, batch_size, threads, device, runtime))


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    trial: Trial = None,
    max_flops: MaxFlops = None,
    max_params: MaxParams = None,
    max_latency: MaxLatency = None,
    onnx: Onnx = False,
    same_model: SameModel = False,
) -> None:
    """Write out the best complete model that fits."""
    from ablate.commands.export import export_run

    budgets = {"flops": max_flops, "params": max_params, "latency": max_latency}
    show(str(export_run(run, out, trial, budgets, onnx, same_model)))


@app.command()
def retrain(
    run: RunPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the new run and its export. Again, it resumes.")],
    trial: Trial = None,
    max_flops: MaxFlops = None,
    max_params: MaxParams = None,
    max_latency: MaxLatency = None,
    overrides: Overrides = None,
    all_data: Annotated[bool, typer.Option("--all-data", help="Train on the validation split too.")] = False,
    onnx: Onnx = False,
    address: Address = None,
    in_process: InProcess = False,
    same_model: SameModel = False,
) -> None:
    """Train the model that `export` would choose for three times as long, and export it."""
    from ablate.api import executor_maker, write_report
    from ablate.commands.retrain import retrain

    folder = retrain(
        run,
        out,
        trial=trial,
        budgets={"flops": max_flops, "params": max_params, "latency": max_latency},
        assignments=overrides or (),
        all_data=all_data,
        onnx=onnx,
        make_executor=executor_maker(address, in_process),
        write_report=write_report,
        same_model=same_model,
    )
    show(str(folder))


@app.command()
def predict(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A folder that `export` or `retrain` wrote, or its model.onnx.")
    ],
    images: Annotated[list[Path], typer.Argument(metavar="IMAGES...", help="Files, or folders to look through.")],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="It gets the columns path, label and probability.")],
    device: Device = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the export's copy of the model's factory or plugins.")
    ] = False,
    transform: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="What your own Dataset did to each image, or none.")
    ] = None,
    all_classes: Annotated[bool, typer.Option("--all-classes", help="Add each class's probability.")] = False,
) -> None:
    """Label images with an exported model."""
    from ablate.commands.predict import predict

    predict(model, images, out, device, trust_code, transform, all_classes)


@app.command()
def evaluate(
    model: Annotated[Path, typer.Argument(metavar="RUN_OR_MODEL", help="A run folder, or an export.")],
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="Labelled images, as for data.source.")],
    trial: Annotated[
        list[int] | None, typer.Option(metavar="N", help="These trials.  [default: the front, or every arm]")
    ] = None,
    overrides: Overrides = None,
    device: Device = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the export's copy of the model's factory or plugins.")
    ] = False,
    format: Annotated[TableFormat, typer.Option(case_sensitive=False)] = TableFormat.markdown,
) -> None:
    """Score stored weights on other labelled images, with no training."""
    from ablate.commands.evaluate import evaluation_text

    sys.stdout.write(evaluation_text(model, source, trial or (), overrides or (), device, trust_code, format.value))


@app.command()
def methods(
    run: RunPath, format: Annotated[TextFormat, typer.Option(case_sensitive=False)] = TextFormat.markdown
) -> None:
    """Print the appendix from which someone else can repeat the study."""
    from ablate.commands.methods import methods_text

    sys.stdout.write(methods_text(run, format.value))


def _interrupt(number: int, frame: object) -> None:
    # A closed terminal sends this twice, and the second must not cut the cleaning up short.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise Interrupted(number)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _interrupt)
    try:
        app(arguments, prog_name="ablate")
    except AblateError as error:
        notify(f"error: {error}")
        sys.exit(error.exit_status)
    except Interrupted as stop:
        resumes = arguments[0] in ("run", "confirm", "retrain")
        notify("Interrupted. The same command carries on." if resumes else "Interrupted.")
        sys.exit(stop.exit_status)
