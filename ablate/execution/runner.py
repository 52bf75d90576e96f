"""Running a study into its folder, and confirming a finished one."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import optuna

from ablate.analysis.formatting import counted
from ablate.analysis.trials import front_records
from ablate.console import notify
from ablate.data.dataset import Dataset, open_dataset, open_test
from ablate.errors import InputError, RunFailed
from ablate.execution.launch import Work, launch
from ablate.execution.ray.session import cluster_address
from ablate.execution.resources import this_machine
from ablate.plan.arms import plan_arms
from ablate.plan.planner import Planner
from ablate.plan.resuming import data_changes, outdated, require_comparable
from ablate.plan.survey import COUNTABLE, survey
from ablate.schedulers.ablation import FIRST_CONFIRMATION_SEED, AblationAgenda, FixedAgenda, Wanted
from ablate.schedulers.search import SearchAgenda
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder
from ablate.store.records import DataSummary, Manifest, Phase
from ablate.store.store import Ledger
from ablate.study.reading import to_yaml
from ablate.study.study import Study, load_study

WriteReport = Callable[[RunFolder], object]
SURVEYED = 64  # models of a space too large to count, before a search starts


def _work(study: Study, folder: RunFolder, address: str | None, write_report: WriteReport) -> Work:
    address = cluster_address(address)
    dataset = open_dataset(study.spec.data, notify)
    planner = Planner(study, dataset.channels, len(dataset.classes))
    work = Work(planner, dataset, address, lambda: write_report(folder))
    if not address:
        work.allotter([this_machine()])
    return work


def run(study: Study, folder: RunFolder, write_report: WriteReport, address: str | None, retry_failed: bool) -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    folder.refuse_foreign()
    if folder.is_run() and study.folder.resolve() == folder.path.resolve():  # the run's own copy of the file
        study = replace(study, folder=Path(folder.manifest().study_folder))
    work, search = _work(study, folder, address, write_report), study.spec.search
    most = COUNTABLE if study.space.size <= COUNTABLE else SURVEYED
    found = survey(work.planner, enough=min(search.trials, most)) if search else None
    arms = [] if search else plan_arms(work.planner)
    for (key, reason), points in found.left_out.most_common(3) if found and found.whole else ():
        notify(f"Left out, at {counted(points, 'point')}: {key}: {reason}.")
    with folder.locked():
        _open_run(folder, study, work.planner, work.dataset)
        ledger = Ledger(folder)
        # Where nothing has ever ended but in failure, the cause was not the trials' own.
        if retry_failed or all(record.status in ("failed", "running") for record in ledger.records.values()):
            _reopen_failures(ledger, ("main", "tune"))
        agenda = SearchAgenda(ledger, work.planner, found) if found else AblationAgenda(ledger, work.planner, arms)
        with _outputs_kept_current(work, ledger):
            out_of_time = launch(work, ledger, agenda)
    if out_of_time:
        notify("The time limit is reached. The same command carries on.")
    elif isinstance(agenda, SearchAgenda) and agenda.exhausted:
        budget = f"{agenda.search.trials} trials"
        notify(f"The space is exhausted: it has {counted(agenda.total, 'distinct model')}, fewer than the {budget}.")
    _require_result(ledger, "main")


def confirm(
    folder: RunFolder, seeds: int, assignments: Sequence[str], write_report: WriteReport, address: str | None
) -> None:
    """Retrain the front, or an ablation's arms, on fresh seeds. They are chosen before the test split is opened."""
    folder.manifest()
    with folder.locked():
        snapshot = folder.read()
        manifest = snapshot.manifest
        complete = {
            record.key: record for record in snapshot.records if record.phase == "main" and record.accuracy is not None
        }
        chosen = [complete[arm.key] for arm in manifest.arms if arm.key in complete] or front_records(snapshot)
        if not chosen:
            raise InputError(f"{folder.path} has no complete trial to confirm")
        study = _study_of(folder, manifest, assignments)
        work = _work(study, folder, address, write_report)
        changes = data_changes(manifest, study.filled_in()["data"], work.dataset.fingerprint)
        candidates = [work.planner.recorded(record) for record in chosen]
        if any(candidate.key != record.key for candidate, record in zip(candidates, chosen, strict=True)):
            changes.append("model.weights: the file has changed")
        if changes:
            raise InputError("\n  ".join(["this is no longer what the run was trained on:", *changes]))
        if (test := open_test(study.spec.data, work.dataset, notify)) is None:
            notify("The data has no test split, so the fresh seeds are scored on validation alone.")
        used = {record.seed for record in snapshot.records if record.phase != "confirm"}
        fresh = islice((seed for seed in count(FIRST_CONFIRMATION_SEED) if seed not in used), seeds)
        wanted = (Wanted(c, seed, "confirm", r.arm) for seed in fresh for c, r in zip(candidates, chosen, strict=True))
        ledger = Ledger(folder)
        _reopen_failures(ledger, ("confirm",))
        with _outputs_kept_current(work, ledger):
            launch(replace(work, test=test), ledger, FixedAgenda(ledger, ("confirm",), wanted))
    _require_result(ledger, "confirm")


def _study_of(folder: RunFolder, manifest: Manifest, assignments: Sequence[str]) -> Study:
    if others := [text for text in assignments if not text.startswith(("data.", "resources."))]:
        raise InputError(f"--set {others[0]}: a confirmation can change only `resources`, and where the data lies")
    sections = {key: manifest.study[key] for key in ("name", "data", "resources")}
    study = load_study(sections | {"plugins": folder.plugin_sources(manifest)}, assignments)
    if changed := [plugin.name for plugin in study.plugins if plugin.digest not in manifest.plugins.values()]:
        raise InputError(f"the plugin {changed[0]} has other code than the run was trained with")
    return replace(study, folder=Path(manifest.study_folder))


def _open_run(folder: RunFolder, study: Study, planner: Planner, dataset: Dataset) -> None:
    facts = ("fingerprint", "classes", "channels", "image_size", "mean", "std", "resize", "streamed")
    sizes = {"train_images": len(dataset.train), "val_images": len(dataset.val)}
    manifest = Manifest(
        name=study.spec.name,
        kind="search" if study.spec.search else "ablation",
        study=study.filled_in(),
        factors=study.factors,
        data=DataSummary(source=study.spec.data.source, **sizes, **{name: getattr(dataset, name) for name in facts}),
        plugins={plugin.name: plugin.digest for plugin in study.plugins},
        weights={name: digest for name, (_, digest) in planner.weights.items()},
        study_folder=str(study.folder),
        id=uuid.uuid4().hex[:12],
    )
    if folder.is_run():
        old = folder.read()
        require_comparable(folder, old, manifest, study)
        kept = old.manifest.model_dump(include={"id"}) | {"launches": old.manifest.launches}
        for record in (dropped := outdated(old, manifest)):
            folder.record_file(record.trial).unlink()
        if len(dropped) < len(old.records):
            kept["factors"] = list(dict.fromkeys(old.manifest.factors + manifest.factors))
            kept |= {"weights": old.manifest.weights | manifest.weights, "arms": old.manifest.arms}
            kept["seeds"] = old.manifest.seeds
        manifest = manifest.model_copy(update=kept)
    folder.write_manifest(manifest)
    for plugin in study.plugins:
        if not plugin.module:
            write_atomically(folder.plugins / plugin.name, plugin.code)
    copies = (
        {"plugins": [p.module or f"{folder.plugins.name}/{p.name}" for p in study.plugins]} if study.plugins else {}
    )
    if Path(study.document.name).resolve() != folder.study_file.resolve():  # else the user is editing this copy
        write_atomically(folder.study_file, to_yaml({"name": study.spec.name} | study.document.content | copies))


def _reopen_failures(ledger: Ledger, phases: tuple[Phase, ...]) -> None:
    for record in ledger.of_phase(*phases):
        if record.status == "failed":
            ledger.save(record.model_copy(update={"status": "running", "reason": None, "finished": None}))


@contextmanager
def _outputs_kept_current(work: Work, ledger: Ledger) -> Iterator[None]:
    def write() -> None:
        ledger.write_csv()
        work.write_report()

    write()  # so that even `kill -9` leaves a report
    try:
        yield
    except BaseException:
        with suppress(RunFailed):  # on a full disk, the first error is the one to show
            write()
        raise
    write()


def _require_result(ledger: Ledger, phase: Phase) -> None:
    records = ledger.of_phase(phase)
    if not any(record.status == "complete" for record in records):
        reasons = dict.fromkeys(f"{record.status}: {record.reason}" for record in records if record.reason)
        raise RunFailed("\n  ".join([f"no trial completed; see {ledger.folder.report_file}", *list(reasons)[:3]]))
