"""What is trained, retried and refused. Training is made up here; test_on_ray.py has the real thing."""

import shutil
import threading
from collections import Counter
from itertools import chain, count, islice
from types import SimpleNamespace
from unittest import mock

import pytest

import ablate
from ablate.errors import InputError, RunFailed
from ablate.execution import outputs, run
from ablate.execution.resources import Machine
from ablate.execution.workers.inline import InlineExecutor
from ablate.schedulers.ablation import AblationScheduler
from ablate.schedulers.scheduler import Task
from ablate.schedulers.search import SearchScheduler
from ablate.store.folder import RunFolder
from ablate.study.sections import SAMPLERS
from tests.execution.made_up import MadeUp, by_size, confirm_on, ends, halting_in, learning, pretend_run, run_on
from tests.studies import study, without_timings

SPACE = {
    "model.embed_dim": {"choice": [6, 8, 12, 16]},
    "model.heads": {"choice": [2, 4]},
    "model.window_size": {"choice": [2, 4, 8]},
}
CARD = Machine(16, 1, 80 * 10**9)
DISTINCT = 14  # width 6 takes no 4 heads, and windows 4 and 8 are one model


@pytest.fixture
def search(images):
    return lambda **settings: study(images, space=SPACE, search={"sampler": "random", "trials": 4} | settings)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_small_space_is_trained_once_through_across_launches(search, sampler, tmp_path, capsys):
    first = pretend_run(search(sampler=sampler, trials=9), tmp_path).records
    records = pretend_run(search(sampler=sampler, trials=50), tmp_path).records
    assert records[:9] == first
    assert len(records) == len({record.key for record in records}) == DISTINCT
    assert "The space is exhausted: it has 14 distinct models" in capsys.readouterr().err


@pytest.mark.parametrize("sampler", ["cost_aware", "tpe"])
def test_ranges_and_budgets_hold(images, sampler, tmp_path):
    space = {"model.depths": [{"low": 1, "high": 6}], "model.mlp_ratio": {"low": 0.5, "high": 4, "step": 0.1}}
    space["train.lr"] = {"low": 1e-4, "high": 1e-2, "log": True}
    content = study(
        images, space=space, search={"sampler": sampler, "trials": 8, "max_flops": "20k", "min_flops": "9k"}
    )
    pretend_run(content, tmp_path)
    trials = ablate.load_run(tmp_path).trials
    assert len(trials) == 8
    assert trials["flops"].between(9_000, 20_000).all() and trials["train.lr"].between(1e-4, 1e-2).all()
    assert (tmp_path / "trials.csv").read_text().count("complete") == 8
    assert len(ablate.load_run(tmp_path).optuna_study.best_trials) == trials["pareto"].sum()


def test_an_interrupted_and_moved_run_ends_as_an_undisturbed_one(search, tmp_path):
    with pytest.raises(RunFailed):
        pretend_run(search(), tmp_path / "first", halting_in(2))
    assert [r.status for r in RunFolder(tmp_path / "first").read().records] == ["running"] * 3
    shutil.move(tmp_path / "first", tmp_path / "moved")
    for name in ("moved", "undisturbed"):
        pretend_run(search(), tmp_path / name)
    assert without_timings(tmp_path / "moved") == without_timings(tmp_path / "undisturbed")


def test_the_time_limit_starts_no_further_trial(search, tmp_path, capsys):
    assert len(pretend_run(search(time_limit=1e-6), tmp_path).records) == 1
    assert "time limit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("train.epochs=3", "train.epochs: was 2, now 3"),
        ("model.mlp_ratio=1", "model.mlp_ratio: was 4, now 1"),
        ("data.fraction=0.5", "data.fraction: was 1, now 0.5"),
        ("search.seed=1", "search.seed: was 0, now 1"),
    ],
)
def test_an_incomparable_change_is_refused_and_nothing_is_touched(search, change, named, tmp_path):
    pretend_run(search(), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=f"(?s){named}.*start afresh"):
        pretend_run(search(), tmp_path, overrides=[change])
    assert {path: path.read_bytes() for path in before} == before


def test_widening_the_space_keeps_the_old_trials(search, tmp_path):
    old = pretend_run(search(sampler="cost_aware"), tmp_path).records
    wider = ["space.train.lr={choice: [0.01, 0.02]}", "space.model.depths={choice: [[2], [3]]}", "search.trials=9"]
    assert pretend_run(search(sampler="cost_aware"), tmp_path, overrides=wider).records[:4] == old
    assert list(ablate.load_run(tmp_path).trials["train.lr"][:4]) == [0.01] * 4


def test_a_foreign_folder_and_a_second_driver_are_refused(search, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        pretend_run(search(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    with RunFolder(tmp_path / "run").locked(), pytest.raises(InputError, match="another ablate process"):
        pretend_run(search(), tmp_path / "run")


def test_asking_for_more_than_exists_is_refused_before_anything_starts(search, tmp_path):
    for key in ("gpus_per_trial", "cpus_per_trial"):
        with pytest.raises(InputError, match=f"resources.{key}: .*1000"):
            pretend_run(search(), tmp_path / "run", overrides=[f"resources.{key}=1000"])
    assert not (tmp_path / "run").exists()


def test_a_damaged_record_costs_that_trial_alone(search, tmp_path, capsys):
    old = pretend_run(search(), tmp_path).records
    RunFolder(tmp_path).record_file(1).write_text('{"format_version": 1, "tri')
    new = pretend_run(search(), tmp_path).records
    assert [new[n] == old[n] for n in range(4)] == [True, False, True, True]
    assert "00001.json is damaged" in capsys.readouterr().err
    assert len(list(tmp_path.glob("trials/*.damaged"))) == 1


def test_failures_are_retried_then_recorded_and_the_study_goes_on(search, tmp_path):
    attempts = Counter()

    def behaviour(record, resources):
        attempts[trial := record.trial] += 1
        if trial == 0 or (trial == 1 and attempts[1] == 1):
            return ends(record, "crashed", "ValueError: boom")
        return ends(record, "diverged", "nan") if trial == 2 else by_size(record, resources)

    records = pretend_run(search(), tmp_path, behaviour).records
    outcomes = [(record.status, record.reason) for record in records]
    assert outcomes == [("failed", "ValueError: boom"), ("complete", None), ("diverged", "nan"), ("complete", None)]
    assert attempts == {0: 4, 1: 2, 2: 1, 3: 1}
    assert pretend_run(search(), tmp_path).records == records
    assert pretend_run(search(), tmp_path, retry_failed=True).records[0].status == "complete"


def test_crashes_between_finished_epochs_never_add_up(search, tmp_path):
    def one_epoch_at_a_time(record, resources):
        return chain([next(by_size(record, resources))], ends(record, "crashed"))

    records = pretend_run(search(trials=1), tmp_path, one_epoch_at_a_time, overrides=["train.epochs=9"]).records
    assert records[0].status == "complete"


def test_trials_that_all_fail_alike_stop_the_study(search, tmp_path):
    with pytest.raises(RunFailed, match=r"first 4 trials all failed alike.*\n.*no layer 3"):
        pretend_run(search(trials=12), tmp_path, lambda r, _: ends(r, "crashed", f"no layer {r.trial}"))
    mended = pretend_run(search(trials=12), tmp_path, overrides=["train.batch_size=8"]).records
    assert {(record.status, record.train["batch_size"]) for record in mended} == {("complete", 8)}


def test_once_trials_have_ended_in_two_ways_a_failure_no_longer_goes_through_them_all(search, tmp_path):
    def all_but_the_first(record, resources):
        return ends(record, "crashed", "boom") if record.trial else by_size(record, resources)

    def walks(trials):
        with mock.patch.object(SearchScheduler, "trials", autospec=True, side_effect=SearchScheduler.trials) as spy:
            done = pretend_run(search(trials=trials), tmp_path / str(trials), all_but_the_first, at_once=1).records
        assert len(done) == trials
        return spy.call_count

    assert walks(3) == walks(8)


def test_the_folds_of_one_faulty_model_do_not_stop_the_study(search, tmp_path):
    def first_is_faulty(record, resources):
        return ends(record, "crashed", "boom") if record.trial < 5 else by_size(record, resources)

    records = pretend_run(search(trials=2), tmp_path, first_is_faulty, overrides=["data.folds=5"], at_once=1).records
    assert [record.status for record in records] == ["failed"] * 5 + ["complete"] * 5


def test_running_out_of_memory_gets_the_card_to_itself_then_no_graph_and_only_then_smaller_passes(search, tmp_path):
    tried = []

    def behaviour(record, resources):
        if record.trial == 0:
            tried.append((resources.crowd, resources.graphs, resources.micro_batches))
            if resources.micro_batches < 4:
                return ends(record, "out_of_memory")
        return by_size(record, resources)

    records = pretend_run(search(), tmp_path, behaviour, machine=CARD, overrides=["resources.retries=0"]).records
    assert tried == [(16, True, 1), (1, True, 1), (1, False, 1), (1, False, 2), (1, False, 4)]
    assert (records[0].status, records[0].train["batch_size"]) == ("complete", 32)


def test_a_trial_that_brings_its_worker_down_fails_alone_and_costs_its_neighbours_nothing(search, tmp_path):
    class SharedCard(MadeUp):
        def poll(self):
            if 0 in self.running and not lost:
                lost.extend(self.running)
                crowds.append(len(lost))
            if not lost:
                return super().poll()
            return ends(SimpleNamespace(trial=lost.pop()), "lost" if crowds[-1] > 1 else "crashed", "CUDA error")[0]

        def submit(self, *task):
            waiting.append(task) if lost else super().submit(*task)  # for the new process

        def release(self, trial):
            super().release(trial)
            while waiting and not lost:
                self.submit(*waiting.pop(0))

    lost, waiting, crowds = [], [], []
    records = run_on(
        SharedCard(at_once=16, machine=CARD), search(), tmp_path, overrides=["resources.retries=0"]
    ).records
    assert [(r.status, r.reason) for r in records] == [("failed", "CUDA error"), *[("complete", None)] * 3]
    assert crowds[0] == 4 and crowds[-1] == 1 and len(crowds) <= 3


def test_a_trial_that_always_crashes_at_one_epoch_fails_although_it_goes_back_to_an_older_checkpoint(search, tmp_path):
    def from_the_start(record, resources):
        attempts.append(len(record.curve))
        return chain(islice(by_size(record.model_copy(update={"curve": []}), resources), 3), ends(record, "crashed"))

    attempts = []
    with pytest.raises(RunFailed, match="no trial completed"):
        pretend_run(search(trials=1), tmp_path, from_the_start, overrides=["train.epochs=9"])
    assert attempts == [0, 3, 3, 3]


def test_a_full_disk_stops_the_launch_and_costs_no_trial(search, tmp_path):
    with pytest.raises(RunFailed, match="No space left"):
        pretend_run(search(), tmp_path, lambda r, _: ends(r, "storage_failed", "No space left on device"))
    assert [record.status for record in pretend_run(search(), tmp_path).records] == ["complete"] * 4


def ablation(images, **settings):
    space = {"model.block": {"choice": ["spatial_mlp", "pooling"]}, "model.shift": {"choice": ["mask", "pad"]}}
    return study(images, space=space, ablation={"seeds": 2} | settings)


def test_raising_the_seeds_trains_only_the_new_ones(images, tmp_path):
    old = pretend_run(ablation(images), tmp_path).records
    records = pretend_run(ablation(images, seeds=3), tmp_path).records
    assert records[:6] == old
    arms = ["baseline", "block=pooling", "shift=pad"]
    assert [(record.seed, record.arm) for record in records] == [(seed, arm) for seed in range(3) for arm in arms]


def test_each_arm_is_compared_at_its_own_best_rate_found_on_another_seed(images, tmp_path):
    def behaviour(record, resources):
        best = {"spatial_mlp": 0.02, "pooling": 0.001}[record.model["block"]]
        return learning(record, 0.8 - abs(record.train["lr"] - best))

    content = ablation(images, tune=[0.001, 0.005, 0.02])
    with pytest.raises(RunFailed):
        pretend_run(content, tmp_path, halting_in(4, behaviour))
    snapshot = pretend_run(content, tmp_path, behaviour)
    tuning, compared = ([r for r in snapshot.records if r.phase == phase] for phase in ("tune", "main"))
    assert len(tuning) == 6, "pad shares the tuning of mask"
    assert not {record.seed for record in tuning} & {record.seed for record in compared}
    rates = {"baseline": 0.02, "block=pooling": 0.001, "shift=pad": 0.02}
    assert {arm.name: arm.tuned_lr for arm in snapshot.manifest.arms} == rates
    assert {(r.arm, r.train["lr"]) for r in compared} == set(rates.items())


def test_confirm_retrains_the_front_on_fresh_seeds_and_leaves_it_as_it_was(search, tmp_path):
    pretend_run(search(), tmp_path)
    before = ablate.load_run(tmp_path)
    for seeds in (2, 3):
        confirm_on(MadeUp(), tmp_path, seeds)
    after = ablate.load_run(tmp_path)
    confirmed = [record for record in after.snapshot.records if record.phase == "confirm"]
    assert after.trials.equals(before.trials)
    assert Counter(record.flops for record in confirmed) == dict.fromkeys(before.front["flops"], 3)
    assert len({record.seed for record in after.snapshot.records}) == 4


def test_trials_overlap_up_to_the_limit(search, tmp_path):
    def noting(record, resources):
        beside.append(sum(not other.ended for other in RunFolder(tmp_path).read().records))
        return by_size(record, resources)

    beside = []
    pretend_run(search(trials=6), tmp_path, noting, overrides=["resources.max_concurrent=2"])
    assert max(beside) == 2


def test_a_trial_that_is_paused_and_taken_up_again_equals_one_that_never_paused(images, tmp_path, monkeypatch):
    class OneEpochAtATime(AblationScheduler):
        def next_task(self):
            task = Task.whole(paused.pop(0)) if paused else super().next_task()
            return task and Task(task.record, len(task.record.curve) + 1)

        def observe(self, record):
            super().observe(record)
            seen.append(RunFolder(tmp_path / "paused").read().records[record.trial].status)
            paused.extend([] if record.ended else [record])

    content, paused, seen = ablation(images, seeds=1) | {"train": {"epochs": 3, "flip": True}}, [], []
    run_on(InlineExecutor(), content, tmp_path / "whole")
    monkeypatch.setattr(run, "AblationScheduler", OneEpochAtATime)
    run_on(InlineExecutor(2), content, tmp_path / "paused")
    assert Counter(seen) == {"paused": 6, "complete": 3}
    assert without_timings(tmp_path / "paused") == without_timings(tmp_path / "whole")


def test_a_slow_pick_holds_up_no_record(search, tmp_path, monkeypatch):
    class Elsewhere(MadeUp):
        trains_elsewhere = True

    def slow_pick(scheduler):
        if len(scheduler.trials()) == 1:
            waited.append(first_is_recorded.wait(timeout=60))
        return next_task(scheduler)

    def write_record(folder, record):
        write(folder, record)
        if record.status == "complete":
            first_is_recorded.set()

    first_is_recorded, waited = threading.Event(), []
    next_task, write = SearchScheduler.next_task, RunFolder.write_record
    monkeypatch.setattr(SearchScheduler, "next_task", slow_pick)
    monkeypatch.setattr(RunFolder, "write_record", write_record)
    assert [record.status for record in run_on(Elsewhere(), search(), tmp_path).records] == ["complete"] * 4
    assert waited == [True]


def test_an_error_in_a_pick_in_the_background_ends_the_launch(search, tmp_path, monkeypatch):
    def failing_pick(scheduler):
        if scheduler.trials():
            raise RunFailed("no second pick")
        return next_task(scheduler)

    next_task = SearchScheduler.next_task
    monkeypatch.setattr(SearchScheduler, "next_task", failing_pick)
    monkeypatch.setattr(MadeUp, "trains_elsewhere", True)
    with pytest.raises(RunFailed, match="no second pick"):
        pretend_run(search(), tmp_path)


def test_the_csv_keeps_up_with_a_small_study_and_is_rewritten_seldom_once_that_is_dear(search, tmp_path, monkeypatch):
    def csv_of(snapshot):
        clock[0] += seconds
        written.append(sum(record.ended for record in snapshot.records))
        return ""

    clock = [0.0]
    monkeypatch.setattr(outputs, "trials_csv", csv_of)
    monkeypatch.setattr(outputs, "time", SimpleNamespace(thread_time=lambda: clock[0], monotonic=count(1).__next__))
    for seconds, expected in ((0, [0, 1, 2, 3, 4, 4]), (100, [0, 4])):  # noqa: B007 - `csv_of` reads it
        written = []
        pretend_run(search(), tmp_path / str(expected))
        assert written == expected
