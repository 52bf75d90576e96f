"""Confirming a finished study: its chosen models again, on fresh seeds, scored on the test splits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ablate.analysis.arms import looks_taken, results_on_test
from ablate.analysis.front import front_trials
from ablate.analysis.trials import complete_trial, in_study
from ablate.console import notify
from ablate.data.loading import open_dataset, open_test
from ablate.data.other_tests import open_other_tests
from ablate.data.sources.factory import factory_datasets
from ablate.errors import InputError, InvalidSettings
from ablate.execution.executor import Executor
from ablate.execution.launch import Launch
from ablate.execution.outputs import WriteReport
from ablate.execution.run import require_comparison, require_result
from ablate.plan import code_changes, confirming, resuming
from ablate.plan.candidate import Candidate
from ablate.plan.datasets import OpenData, planned, with_views
from ablate.plan.loading import SETTABLE, study_to_confirm
from ablate.plan.opening import reopened, with_lost_reopened
from ablate.plan.planner import Planner
from ablate.schedulers.confirmation import ConfirmationScheduler
from ablate.schedulers.folds import over_folds
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.folds import with_folds_joined
from ablate.store.records import Manifest, TrialRecord
from ablate.store.writer import RunWriter
from ablate.study.study import references_in
from ablate.usercode.references import register_from_program


def confirm_run(
    folder: RunFolder,
    seeds: int,
    assignments: Sequence[str],
    executor: Executor,
    write_report: WriteReport,
    trials: Sequence[int] = (),
    same_model: bool = False,
    datasets: Mapping[str, Any] | None = None,
) -> None:
    """Retrain `trials`, or the front or the arms, on fresh seeds. They are chosen before the test split is opened."""
    folder.manifest()
    with folder.locked():
        snapshot = folder.read()
        manifest, chosen = snapshot.manifest, _chosen(folder, snapshot, trials)
        for record in chosen:
            register_from_program(references_in(record.model, record.train).values())
        ids = dict.fromkeys(record.dataset for record in chosen)
        _require_one_place([manifest.on(id) for id in ids], assignments)
        data = [_opened(folder, manifest, id, chosen, assignments, datasets) for id in ids]
        models: list[tuple[Candidate, str | None]] = []
        for each in data:
            snapshot = replace(snapshot, records=code_changes.with_signatures(folder, snapshot, each.planner))
            own = [record for record in chosen if record.dataset == each.id]
            models += _checked(own, each.planner, manifest)
            manifest = code_changes.accept_edits(folder, manifest, each.planner, own, same_model)

        data = [_with_tests(folder, manifest.on(each.id), each) for each in data]
        views: dict[str | None, Manifest] = {id: manifest.on(id) for id in manifest.datasets}
        views |= {each.id: confirming.with_tests(manifest.on(each.id), each) for each in data}
        manifest, labels = with_views(views, manifest), confirming.labels_of(views, data)
        fresh = [reopened(record) for record in snapshot.records if record.phase == "confirm"]
        fresh = confirming.with_unscored_reopened(manifest, with_lost_reopened(folder, manifest, fresh, labels))
        records = with_folds_joined(manifest, [*(r for r in snapshot.records if r.phase != "confirm"), *fresh])
        confirmation = ConfirmationScheduler(manifest, records, models, seeds)
        manifest = with_views({id: confirmation.noted_in(view, id) for id, view in views.items()}, manifest)
        launch = Launch(data, executor, write_report, is_confirmation=True)
        scheduler = over_folds(confirmation, manifest)
        if not executor.on_cluster:
            launch.policy(scheduler)

        store = RunWriter(folder)
        store.amend_manifest(**dict(manifest) | {"looks": looks_taken(snapshot)})
        folder.predictions.write_all_labels(labels)
        launch.train(store, scheduler)
    require_result(store, confirmation.trials(), scheduler)
    if any(each.test is not None for each in data):
        require_comparison(store, results_on_test)


def _chosen(folder: RunFolder, snapshot: Snapshot, trials: Sequence[int]) -> list[TrialRecord]:
    if trials:
        return [complete_trial(snapshot, trial) for trial in trials]
    complete = {record.key: record for record in in_study(snapshot) if record.status == "complete"}
    if chosen := [complete[arm.key] for arm in snapshot.manifest.arms if arm.key in complete] or front_trials(snapshot):
        return chosen
    raise InputError(f"{folder.path} has no complete trial to confirm")


def _require_one_place(views: list[Manifest], assignments: Sequence[str]) -> None:
    moves = [text for text in assignments if text.startswith(("data.source", "data.factory"))]
    if moves and len({view.data.source for view in views}) > 1:
        raise InputError(
            f"--set {moves[0]}: this run has several sources. Give their new places in the study, and run that again "
            "first, which trains nothing."
        )


def _opened(
    folder: RunFolder,
    manifest: Manifest,
    id: str | None,
    chosen: list[TrialRecord],
    assignments: Sequence[str],
    datasets: Mapping[str, Any] | None,
) -> OpenData:
    """Raises unless it is the data that the run was trained on."""
    study, manifest = replace(study_to_confirm(folder, assignments, id), metric=manifest.metric), manifest.on(id)
    if changes := confirming.setting_changes(manifest, study):
        raise InputError(f"{changes[0]}. {SETTABLE}: change it in the study, and run that again first.")
    user_datasets = factory_datasets(study, datasets)
    cropped = any(record.train["crop"] == "resized" for record in chosen)
    dataset = open_dataset(study.spec.data, notify, datasets=user_datasets, cropped=cropped)
    _require_as_trained(resuming.data_changes(manifest, study.filled_in()["data"], dataset.fingerprint))
    _require_as_trained(confirming.group_changes(folder, manifest, dataset))
    return planned(study, dataset, user_datasets, id)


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


def _with_tests(folder: RunFolder, manifest: Manifest, data: OpenData) -> OpenData:
    spec = data.study.spec.data
    if (test := open_test(spec, data.dataset, notify, datasets=data.user_datasets)) is None:
        scored_on = "validation and `data.tests`" if spec.tests else "validation alone"
        notify(f"The data has no test split, so the fresh seeds are scored on {scored_on}.")
    confirming.require_own_test(folder, manifest, data, test)
    return replace(data, test=test, other_tests=open_other_tests(spec, data.dataset, test, notify, data.study.folder))


def _require_as_trained(changes: list[str]) -> None:
    if changes:
        raise InputError("\n  ".join(["this is no longer what the run was trained on:", *changes]))
