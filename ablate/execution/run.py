"""Running a study into its folder."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from ablate.analysis.arms import ArmResult, arm_results, looks_taken, why_nothing_compares
from ablate.analysis.trials import in_study
from ablate.console import notify
from ablate.data.dataset import Dataset
from ablate.data.loading import open_dataset
from ablate.data.sources.torch_datasets import UserDatasets
from ablate.errors import InvalidSettings, RunFailed
from ablate.execution.executor import Executor
from ablate.execution.launch import Launch
from ablate.execution.outputs import WriteReport
from ablate.execution.stopwatch import Stopwatch
from ablate.formatting import counted, duration
from ablate.plan import code_changes, confirming, resuming
from ablate.plan.arms import PlannedArm, plan_arms
from ablate.plan.candidate import Candidate
from ablate.plan.datasets import open_data, with_dataset_ids, with_views
from ablate.plan.opening import new_manifest, rebuilt, stored_trials, with_lost_reopened, write_run
from ablate.plan.planner import Planner
from ablate.plan.survey import COUNTABLE, SURVEYED, survey
from ablate.schedulers.ablation import AblationScheduler
from ablate.schedulers.folds import over_folds
from ablate.schedulers.scheduler import Scheduler
from ablate.store.folder import LostManifest, RunFolder, Snapshot
from ablate.store.folds import with_folds_joined
from ablate.store.records import Latency, Manifest, TrialRecord
from ablate.store.writer import RunWriter
from ablate.study.sections import SearchSpec
from ablate.study.study import Study


def run_into(
    study: Study,
    folder: RunFolder,
    executor: Executor,
    write_report: WriteReport,
    retry_failed: bool,
    datasets: UserDatasets | None = None,
    same_model: bool = False,
    check: Callable[[Candidate], None] | None = None,
) -> None:
    """Nothing is written until the whole study is planned, known to fit the run, and its models have passed `check`."""
    folder.refuse_foreign()
    with ExitStack() as held:
        old = None
        if exists := folder.is_run():
            held.enter_context(folder.locked())
            with suppress(LostManifest):
                old = folder.read()
        if old and (study.space.of_data.factors or old.manifest.datasets):
            old = with_dataset_ids(old)
        data = open_data(
            study, _opened, datasets, old.records if old else list(filter(None, folder.records().values()))
        )
        launch, planners = Launch(data, executor, write_report), [each.planner for each in data]
        if not executor.on_cluster:
            launch.policy()

        views = {each.id: new_manifest(each) for each in data}
        manifest = with_views(views, None)
        if exists and not old:
            old = rebuilt(folder, manifest)
            old = with_dataset_ids(old) if manifest.datasets else old
        records = stored_trials(folder, old, manifest, planners, retry_failed) if old else []
        tested = {each.id: each for each in data}  # apart from `data`, as no trial of this launch may see a test set
        if old and records:
            for each in data:
                views[each.id], tested[each.id] = confirming.present_tests(old, views[each.id], each)
            manifest = with_views(views, old.manifest).model_copy(update={"looks": looks_taken(old)})
        labels = confirming.labels_of(views, tested.values())
        to_train = with_folds_joined(manifest, with_lost_reopened(folder, manifest, records, labels))

        for planner in planners:
            planner.load_all_weights()
        stopwatch = None
        if study.spec.search:
            design, stopwatch = _search(to_train, planners[0], manifest.metric, old.latencies if old else [])
            in_use = design.trials()
        else:
            arms = plan_arms(*planners)
            design = AblationScheduler(to_train, arms, manifest, folder.predictions)
            in_use = [record for planner in planners for record in _of_arms(records, planner, arms, old)]
        if old and any(record.has_result for record in records):
            old = replace(old, manifest=_with_code_checked(folder, old.manifest, planners, in_use, same_model))
        if check:
            for candidate in design.expected:
                check(candidate)

        scheduler = over_folds(design, manifest)
        if not old:
            if not executor.on_cluster:
                launch.policy(scheduler)
            held.enter_context(folder.locked(new=True))
        store = write_run(folder, old, manifest.model_copy(update=scheduler.plan()), records, planners)
        if stopwatch:
            stopwatch.save = store.save_latency
            store.save_latency(stopwatch.latency)
            store.amend_manifest(timed_on=stopwatch.latency.timed_on)
        folder.predictions.write_all_labels(labels)
        launch.train(store, scheduler)
    _conclude(store, design, scheduler, study.spec.search)


def _opened(study: Study, datasets: UserDatasets | None) -> Dataset:
    return open_dataset(study.spec.data, notify, datasets=datasets, cropped=study.has_resized_crops)


def _with_code_checked(
    folder: RunFolder, manifest: Manifest, planners: list[Planner], in_use: list[TrialRecord], same_model: bool
) -> Manifest:
    """With the edits that the user vouches for. Raises if these trials had other weights or code than there is now."""
    for planner in planners:
        changes = resuming.weights_changes(manifest, planner)
        resuming.refuse(folder, changes or code_changes.network_changes(planner, in_use))
        manifest = code_changes.accept_edits(folder, manifest, planner, in_use, same_model)
    return manifest


def _conclude(store: RunWriter, design: Scheduler, scheduler: Scheduler, search: SearchSpec | None) -> None:
    """`design` sees a model's folds as one trial, and `scheduler` each on its own."""
    is_out_of_time = scheduler.has_work()
    if search and not is_out_of_time:
        _say_why_it_ended(search, design.trials())
    if not (is_out_of_time and any(record.status in ("paused", "complete") for record in scheduler.trials())):
        require_result(store, in_study(store.snapshot()), design)
    require_comparison(store, arm_results)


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
    names = {arm.candidate.architecture: arm.name for arm in reversed(arms) if arm.planner is planner}
    # An edit to its code can give a matched arm another size, and so another architecture.
    settings = {arm.name: arm.candidate.factors for arm in arms}
    unchanged = {a.key: a.name for a in old.manifest.arms if settings.get(a.name) == a.factors} if old else {}
    named = (
        (r, names.get(a) if (a := planner.architecture_of(r)) else None)
        for r in records
        if r.dataset == planner.dataset
    )
    return [r.model_copy(update={"arm": arm}) for r, name in named if (arm := unchanged.get(r.key) or name)]


def require_comparison(store: RunWriter, results: Callable[[Snapshot], list[ArmResult]]) -> None:
    if store.manifest.arms and (reasons := why_nothing_compares(results(store.snapshot()), store.manifest)):
        raise RunFailed("\n  ".join([f"no comparison was possible; see {store.folder.report_file}", *reasons[:5]]))


def require_result(store: RunWriter, records: list[TrialRecord], scheduler: Scheduler) -> None:
    if not any(record.status == "complete" for record in records):
        reasons = dict.fromkeys(f"{record.status}: {record.reason}" for record in scheduler.trials() if record.reason)
        raise RunFailed("\n  ".join([f"no trial completed; see {store.folder.report_file}", *list(reasons)[:3]]))
