"""`ablate export`: choose a model by budget, and write it out."""

import filecmp
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePath

import safetensors.torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ablate.analysis.budgets import cost_named
from ablate.analysis.classes import confusion_of
from ablate.analysis.costs import Cost, study_cost
from ablate.analysis.front import choices
from ablate.analysis.metrics import guessing_score, metric_of
from ablate.analysis.results import Result, no_better_than_guessing, results_of
from ablate.analysis.stats.verdicts import trouble
from ablate.analysis.trials import complete_trial
from ablate.commands.results import read_run
from ablate.commands.trained import complete_trials, config_of, own_plugins, require_same_code, trained_model
from ablate.console import notify, show
from ablate.errors import InputError, RunFailed
from ablate.formatting import FLOPS_MEANING, SEEN_IN_TRAINING, listed, percent, quantity
from ablate.models.export.folder import CONFIG, OF_THE_PROGRAM, ONNX, WEIGHTS, Config
from ablate.models.export.onnx import require_onnx, write_onnx
from ablate.report.privacy import HIDDEN, IS_PATH
from ablate.store.files import require_writable, write_atomically
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import TrialRecord
from ablate.study.values import parse_milliseconds, parse_quantity
from ablate.usercode.plugins import PROGRAM


def _limit(measure: str, text: str) -> float:
    try:
        limit = float(parse_milliseconds(text) if measure == "latency" else parse_quantity(text))
    except ValueError:
        limit = math.nan
    if not limit > 0:
        example = "milliseconds, such as 2.5" if measure == "latency" else "a number such as 3000000, 3M or 4.5G"
        raise InputError(f"--max-{measure} {text}: expected {example}")
    return limit


def _measures(snapshot: Snapshot, models: list[Result], with_latency: bool) -> dict[str, Cost]:
    names = ["flops", "params", *["latency"] * bool(snapshot.latencies)]
    measures = {name: cost_named(snapshot, name) for name in names}
    if with_latency:
        if "latency" not in measures or any(measures["latency"].of(model.record) is None for model in models):
            raise InputError("--max-latency needs a timing of every complete model; run `ablate latency` first")
        notify(f"Judged by: {measures['latency'].name}.")
    return measures


def _remark_on(snapshot: Snapshot, best: Result, fitting: list[Result]) -> None:
    if snapshot.manifest.kind == "ablation":
        notify(f"The best arm is {best.name}" + (f", which {words}." if (words := trouble(best.sample)) else "."))
        for other in fitting:
            if other.status != "complete" and other.score > best.score:
                notify(f"{other.name} has a higher mean, and is passed over: it {trouble(other.sample)}.")
    if no_better_than_guessing(snapshot, best, len(fitting)):
        notify(f"It is no better than guessing, which scores {percent(guessing_score(snapshot.manifest), 2)}.")
    if (confusion := confusion_of(snapshot, best.trials)) and confusion.never_predicted:
        notify(f"On validation it never predicts the class {listed(confusion.never_predicted)}.")


def choose(snapshot: Snapshot, limits: Mapping[str, float]) -> TrialRecord:
    """The best model that fits, as the report picks it. Of an ablation's best arm, the best seed."""
    if not (models := [model for model in results_of(snapshot) if model.status == "complete"]):
        raise InputError("every arm has a diverged or failed seed; name a complete trial with --trial")
    measures = _measures(snapshot, models, "latency" in limits)

    def excess(model: Result) -> float:
        return max(((measures[name].of(model.record) or 0) / limit for name, limit in limits.items()), default=0)

    if not (fitting := [model for model in models if excess(model) <= 1]):
        closest = min(models, key=lambda model: (excess(model), -model.score)).record
        words = {"flops": f"{closest.flops:,} FLOPs", "params": f"{closest.params:,} parameters"}
        needs = " and ".join(words.get(name) or measures[name].text(measures[name].of(closest)) for name in limits)
        raise InputError(f"no complete model fits; the closest is trial {closest.trial}, at {needs}")
    metric = snapshot.manifest.metric
    _, best = choices(measures[next(iter(limits))] if limits else study_cost(snapshot), fitting)[-1]
    _remark_on(snapshot, best, [result for result in results_of(snapshot) if excess(result) <= 1])
    return max((trial for trial in best.trials if trial.status == "complete"), key=lambda trial: trial.scores[metric])


def chosen_trial(
    folder: RunFolder, trial: int | None, budgets: Mapping[str, str | None], same_model: bool = False
) -> tuple[Snapshot, TrialRecord]:
    """The trial that is named, or else the best within the budgets. Also loads the run's plugins."""
    limits = {measure: _limit(measure, text) for measure, text in budgets.items() if text is not None}
    if trial is not None and limits:
        raise InputError("give --trial or a budget, not both")
    snapshot = read_run(folder.path)
    complete_trials(folder, snapshot)
    record = choose(snapshot, limits) if trial is None else complete_trial(snapshot, trial)
    require_same_code(folder, snapshot.manifest, record, same_model)
    return snapshot, record


def export_run(
    path: Path, out: Path, trial: int | None, budgets: Mapping[str, str | None], onnx: bool, same_model: bool = False
) -> None:
    require_writable(out := out.expanduser())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder, so it is left alone")
    if onnx:
        require_onnx()
    folder = RunFolder(path)
    write_export(folder, *chosen_trial(folder, trial, budgets, same_model), out, onnx)


def _without_folders(config: Config) -> Config:
    """A factory's path would show its author's folders. The export has it as a module, so it can go by that name."""
    config = config.model_copy(update={"origin": tree_map_only(str, _last_part, config.origin)})
    reference = config.model.get("factory")
    if not reference or not IS_PATH.fullmatch(reference):
        return config
    module = config.factories[reference]
    portable = f"{module}:{reference.rpartition(':')[2]}"
    return config.model_copy(update={"model": config.model | {"factory": portable}, "factories": {portable: module}})


def _last_part(text: str) -> str:
    return HIDDEN + PurePath(text).name if IS_PATH.fullmatch(text) else text


def write_export(folder: RunFolder, snapshot: Snapshot, record: TrialRecord, out: Path, onnx: bool) -> None:
    config, net = config_of(snapshot.manifest, record), trained_model(folder, snapshot.manifest, record)
    with tempfile.TemporaryDirectory() as scratch:  # so that a failed check leaves nothing in `out`
        files, description = Path(scratch), _without_folders(config).model_dump_json(indent=1)
        state = {name: tensor.contiguous().clone() for name, tensor in net.state_dict().items()}
        (files / WEIGHTS).write_bytes(safetensors.torch.save(state))
        if onnx:
            notify(f"onnxruntime agrees with PyTorch within {write_onnx(net, config.preprocessing, files / ONNX):.1e}.")
        for plugin in own_plugins(folder, snapshot.manifest):
            if plugin.name in (*config.plugins, *config.factories):
                for name, code in plugin.files.items():
                    write_atomically(files / name, code)
        try:
            if (out / ONNX).exists() and not filecmp.cmp(out / WEIGHTS, files / WEIGHTS, shallow=False):
                (out / ONNX).unlink()  # of an earlier retraining into this folder
            for file in filter(Path.is_file, files.rglob("*")):
                write_atomically(out / file.relative_to(files), file.read_bytes())
            write_atomically(out / CONFIG, description)
        except OSError as error:
            raise RunFailed(f"cannot write {out}: {error.strerror}") from error
    if paths := [
        arg for arg in tree_leaves(config.model.get("args")) if isinstance(arg, str) and IS_PATH.fullmatch(arg)
    ]:
        notify(f"{CONFIG} shows {listed(paths)}, as the model is built with that under `model.args`.")
    if PROGRAM in config.factories.values():
        notify(f"The model's class {OF_THE_PROGRAM}")
    if config.preprocessing.needs_transform:
        notify("The export does not hold what your Dataset does to an image, so `predict` will ask for --transform.")
    size = f"{quantity(record.flops)} FLOPs, {quantity(record.params)} parameters"
    score = f"{percent(config.origin['score'], 2)} {metric_of(snapshot.manifest).noun} on validation"
    notify(f"Trial {record.trial} ({record.name}): {score}, {size}.")
    notify("\n".join([*[SEEN_IN_TRAINING] * snapshot.manifest.trained_on_val, FLOPS_MEANING]))
    show(str(out))
