"""Running a study into its folder, and confirming a finished one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from ablate.analysis.arms import ArmResult, arm_results, looks_taken, results_on_test, why_nothing_compares
from ablate.analysis.front import front_trials
from ablate.analysis.trials import complete_trial, in_study
from ablate.console import notify
from ablate.data.loading import open_dataset, open_test
from ablate.data.sources.factory import factory_datasets
from ablate.data.sources.torch_datasets import UserDatasets
from ablate.data.sources.transforms import gives_plain_images
from ablate.errors import InputError, InvalidSettings, RunFailed
from ablate.execution.executor import Executor
from ablate.execution.launch import Launch
from ablate.execution.outputs import WriteReport
from ablate.execution.stopwatch import Stopwatch
from ablate.formatting import counted, duration
from ablate.plan import code_changes, confirming, resuming
from ablate.plan.arms import PlannedArm, plan_arms
from ablate.plan.augmenting import with_augmentation
from ablate.plan.candidate import Candidate
from ablate.plan.loading import SETTABLE, study_to_confirm
from ablate.plan.opening import new_manifest, rebuilt, reopened, stored_trials, with_lost_reopened, write_run
from ablate.plan.planner import Planner
from ablate.plan.scoring import with_scoring
from ablate.plan.survey import COUNTABLE, survey
from ablate.schedulers.ablation import AblationScheduler
from ablate.schedulers.confirmation import ConfirmationScheduler
from ablate.schedulers.scheduler import Scheduler
from ablate.store.folder import LostManifest, RunFolder, Snapshot
from ablate.store.records import Latency, Manifest, TrialRecord
from ablate.store.writer import RunWriter
from ablate.study.sections import SearchSpec
from ablate.study.study import Study

SURVEYED = 64  # models of a space too large to count, before a search starts


def _prepare(
    study: Study,
    executor: Executor,
    write_report: WriteReport,
    datasets: UserDatasets | None,
    cropped: bool,
    stored: Sequence[TrialRecord] | None = None,
) -> Launch:
    """`stored` are the run's trials, where the study is to plan new ones beside them."""
    dataset = open_dataset(study.spec.data, notify, datasets=datasets, cropped=cropped)
    study = with_scoring(study, dataset)
    if stored is not None:
        study = with_augmentation(study, dataset, stored)
    planner = Planner(study, dataset.channels, len(dataset.classes), dataset.classes)
    launch = Launch(planner, dataset, executor, write_report)
    if not executor.on_cluster:
        launch.policy()
    return launch


def run_into(
    study: Study,
    folder: RunFolder,
    executor: Executor,
    write_report: WriteReport,
    retry_failed: bool,
    datasets: UserDatasets | None = None,
    same_model: bool = False,
) -> None:
    """Nothing is written until the whole study is planned, and known to fit the run."""
    folder.refuse_foreign()
    with ExitStack() as held:
        old = None
        if exists := folder.is_run():
            held.enter_context(folder.locked())
            with suppress(LostManifest):
                old = folder.read()
        datasets = factory_datasets(study) if datasets is None else datasets
        launch = _prepare(study, executor, write_report, datasets, study.has_resized_crops, old.records if old else [])
        planner, manifest = launch.planner, new_manifest(launch.planner.study, launch.dataset)
        manifest = manifest.model_copy(update={"plain_images": gives_plain_images(datasets, study.spec.data)})

        old = rebuilt(folder, manifest) if exists and not old else old
        records = stored_trials(folder, old, manifest, planner, retry_failed) if old else []
        test = None
        if old and records:
            shown, test = confirming.present_test(old, planner.study, launch.dataset, datasets)
            manifest = manifest.model_copy(update=shown | {"looks": looks_taken(old)})
        labels = confirming.labels_of(manifest, launch.dataset.val, test)
        to_train = with_lost_reopened(folder, manifest, records, labels)

        planner.load_all_weights()
        stopwatch = None
        if study.spec.search:
            scheduler, stopwatch = _search(to_train, planner, manifest.metric, old.latencies if old else [])
            in_use = scheduler.trials()
        else:
            arms = plan_arms(planner)
            scheduler = AblationScheduler(to_train, planner, arms, manifest, folder.predictions)
            in_use = _of_arms(records, planner, arms, old)
        if old and any(record.has_result for record in records):
            changes = resuming.weights_changes(old.manifest, planner)
            resuming.refuse(folder, changes or code_changes.network_changes(planner, in_use))
            old = replace(old, manifest=code_changes.accept_edits(folder, old.manifest, planner, in_use, same_model))

        if not old:
            if not executor.on_cluster:
                launch.policy(scheduler)
            held.enter_context(folder.locked(new=True))
        store = write_run(folder, old, manifest.model_copy(update=scheduler.plan()), records, planner)
        if stopwatch:
            stopwatch.save = store.save_latency
            store.save_latency(stopwatch.latency)
            store.amend_manifest(timed_on=stopwatch.latency.conditions)
        folder.predictions.write_all_labels(labels)
        launch.train(store, scheduler)
    _conclude(store, scheduler, study.spec.search)


def _conclude(store: RunWriter, scheduler: Scheduler, search: SearchSpec | None) -> None:
    if search and not scheduler.has_work():
        _say_why_it_ended(search, scheduler.trials())
    if not (scheduler.has_work() and any(record.status == "paused" for record in scheduler.trials())):  # out of time
        _require_result(store, in_study(store.snapshot()), scheduler)
    _require_comparison(store, arm_results)


def _say_why_it_ended(search: SearchSpec, trials: list[TrialRecord]) -> None:
    if search.budget:
        spent = sum(record.seconds for record in trials)
        notify(f"Training has taken {duration(spent)}, which is {spent / search.budget:.0%} of the budget.")
    elif len(trials) < search.most_trials:
        distinct = counted(len(trials), "distinct model")
        notify(f"The space is exhausted: it has {distinct}, fewer than the {search.most_trials} trials.")


def _search(
    records: list[TrialRecord], planner: Planner, metric: str, latencies: list[Latency]
) -> tuple[Scheduler, Stopwatch | None]:
    from ablate.schedulers.models import PlannedModels  # an ablation needs no Optuna
    from ablate.schedulers.search import SearchScheduler

    study, search = planner.study, planner.study.spec.search
    assert search
    enough = max(search.trials or 0, SURVEYED) if study.space.size <= COUNTABLE else SURVEYED
    found = survey(planner, enough)
    for (key, reason), points in found.left_out.most_common(3) if found.whole else ():
        notify(f"Left out, at {counted(points, 'point')}: {key}: {reason}.")
    try:
        stopwatch = Stopwatch(search, latencies) if search.is_timed else None
        return SearchScheduler(records, search, PlannedModels(planner, found, records), metric, stopwatch), stopwatch
    except InvalidSettings as error:
        raise study.document.error(error.problems) from None


def _of_arms(
    records: list[TrialRecord], planner: Planner, arms: list[PlannedArm], old: Snapshot | None
) -> list[TrialRecord]:
    """The trials of these arms' networks, under the arms' names."""
    names = {arm.candidate.architecture: arm.name for arm in reversed(arms)}
    # An edit to its code can give a matched arm another size, and so another architecture.
    settings = {arm.name: arm.candidate.factors for arm in arms}
    unchanged = {a.key: a.name for a in old.manifest.arms if settings.get(a.name) == a.factors} if old else {}
    named = ((r, names.get(a) if (a := planner.architecture_of(r)) else None) for r in records)
    return [r.model_copy(update={"arm": arm}) for r, name in named if (arm := unchanged.get(r.key) or name)]


def confirm_run(
    folder: RunFolder,
    seeds: int,
    assignments: Sequence[str],
    executor: Executor,
    write_report: WriteReport,
    trials: Sequence[int] = (),
    same_model: bool = False,
) -> None:
    """Retrain `trials`, or the front or the arms, on fresh seeds. They are chosen before the test split is opened."""
    folder.manifest()
    with folder.locked():
        snapshot = folder.read()
        manifest, chosen = snapshot.manifest, _chosen(folder, snapshot, trials)
        study = study_to_confirm(folder, assignments)
        if changes := confirming.setting_changes(manifest, study):
            raise InputError(f"{changes[0]}. {SETTABLE}: change it in the study, and run that again first.")

        datasets, cropped = factory_datasets(study), any(record.train["crop"] == "resized" for record in chosen)
        launch = _prepare(study, executor, write_report, datasets, cropped)
        _require_as_trained(resuming.data_changes(manifest, study.filled_in()["data"], launch.dataset.fingerprint))
        _require_as_trained(confirming.group_changes(folder, manifest, launch.dataset))
        records = code_changes.with_signatures(folder, snapshot, launch.planner)
        models = _checked(chosen, launch.planner, manifest)
        vouched = code_changes.accept_edits(folder, manifest, launch.planner, chosen, same_model).vouched

        if (test := open_test(study.spec.data, launch.dataset, notify, datasets=datasets)) is None:
            notify("The data has no test split, so the fresh seeds are scored on validation alone.")
        confirming.require_own_test(folder, manifest, study, launch.dataset, test)
        manifest = confirming.with_test_split(manifest, test, study.spec.data)
        labels = confirming.labels_of(manifest, launch.dataset.val, test)
        fresh = with_lost_reopened(folder, manifest, [reopened(r) for r in records if r.phase == "confirm"], labels)
        records = [*(record for record in records if record.phase != "confirm"), *fresh]
        scheduler = ConfirmationScheduler(manifest, records, models, seeds)
        if not executor.on_cluster:
            launch.policy(scheduler)

        store = RunWriter(folder)
        shown = confirming.shown_test(manifest) | scheduler.plan()
        store.amend_manifest(**shown, looks=looks_taken(snapshot), vouched=vouched)
        folder.predictions.write_all_labels(labels)
        replace(launch, test=test).train(store, scheduler)
    _require_result(store, scheduler.trials(), scheduler)
    if test is not None:
        _require_comparison(store, results_on_test)


def _chosen(folder: RunFolder, snapshot: Snapshot, trials: Sequence[int]) -> list[TrialRecord]:
    if trials:
        return [complete_trial(snapshot, trial) for trial in trials]
    complete = {record.key: record for record in in_study(snapshot) if record.status == "complete"}
    if chosen := [complete[arm.key] for arm in snapshot.manifest.arms if arm.key in complete] or front_trials(snapshot):
        return chosen
    raise InputError(f"{folder.path} has no complete trial to confirm")


def _checked(chosen: list[TrialRecord], planner: Planner, manifest: Manifest) -> list[tuple[Candidate, str | None]]:
    """Each trial's model and arm. Raises unless it is as it was, and would still train."""
    planner.adopt(chosen, manifest.weights)
    models = [(planner.recorded(record), record.arm) for record in chosen]
    _require_as_trained([*resuming.weights_changes(manifest, planner), *code_changes.network_changes(planner, chosen)])
    for record, (candidate, _) in zip(chosen, models, strict=True):
        try:
            planner.dry_run(candidate)
        except InvalidSettings as error:
            raise InputError(f"trial {record.trial} cannot be trained again: {error}") from None
    return models


def _require_comparison(store: RunWriter, results: Callable[[Snapshot], list[ArmResult]]) -> None:
    if store.manifest.arms and (reasons := why_nothing_compares(results(store.snapshot()), store.manifest)):
        raise RunFailed("\n  ".join([f"no comparison was possible; see {store.folder.report_file}", *reasons[:5]]))


def _require_as_trained(changes: list[str]) -> None:
    if changes:
        raise InputError("\n  ".join(["this is no longer what the run was trained on:", *changes]))


def _require_result(store: RunWriter, records: list[TrialRecord], scheduler: Scheduler) -> None:
    if not any(record.status == "complete" for record in records):
        reasons = dict.fromkeys(f"{record.status}: {record.reason}" for record in scheduler.trials() if record.reason)
        raise RunFailed("\n  ".join([f"no trial completed; see {store.folder.report_file}", *list(reasons)[:3]]))
