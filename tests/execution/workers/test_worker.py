"""Several trials in one worker, with the stand-in for a card. test_on_ray.py has them on Ray."""

import io
import threading
import time
from collections import Counter

import pytest
import torch

import ablate
from ablate.analysis import metrics
from ablate.errors import RunFailed
from ablate.execution.storage import CheckpointStorage
from ablate.execution.workers import worker
from ablate.execution.workers.inline import InlineExecutor
from ablate.training.step import Step
from ablate.training.trainer import Trainer
from tests.execution.crowd import mixed_ablation
from tests.execution.made_up import run_on
from tests.studies import files_of, records, study, without_timings
from tests.training import stand_in

CROWDED = ["resources.trials_per_worker=4"]


def seeds(images, count, **sections):
    return study(images, ablation={"seeds": count, "arms": {"wide": {"model.embed_dim": 12}}}, **sections)


class Watched(InlineExecutor):
    def __init__(self, listener):
        super().__init__()
        self.listener = listener

    def poll(self):
        if event := super().poll():
            self.listener(event)
        return event


def test_a_crowd_with_graphs_gives_the_records_of_eager_trials_one_at_a_time(images, tmp_path, monkeypatch, capsys):
    def count(event):
        running.update({event.trial: (event.kind == "started") - event.is_last})
        crowds.append(running.total())

    run_on(InlineExecutor(), mixed_ablation(images), tmp_path / "alone")
    card, running, crowds = stand_in.install(monkeypatch), Counter(), []
    monkeypatch.setattr(worker, "TURN_SECONDS", 0)  # a step each
    run_on(Watched(count), mixed_ablation(images), tmp_path / "crowd", overrides=CROWDED)
    assert without_timings(tmp_path / "crowd") == without_timings(tmp_path / "alone")
    assert sorted(files_of(tmp_path / "crowd/weights").values()) == sorted(
        files_of(tmp_path / "alone/weights").values()
    )
    assert (max(crowds), card.streams, card.captures) == (4, 4, 6), "eight trials, of which two depend on Python"
    assert capsys.readouterr().err.count("without a CUDA graph") == 1


def test_graphs_can_be_turned_off(images, tmp_path, monkeypatch):
    card = stand_in.install(monkeypatch)
    run_on(InlineExecutor(), study(images, resources={"graphs": "never"}), tmp_path)
    assert (card.streams, card.captures) == (1, 0)


def test_the_trials_times_add_up_to_the_workers(images, tmp_path, monkeypatch):
    """On a clock that only steps move, at one second each."""

    def step(*arguments):
        now[0] += 1
        return call(*arguments)

    now, call = [0], Step.__call__
    monkeypatch.setattr(Step, "__call__", step)
    monkeypatch.setattr(worker, "time", type("Time", (), {**vars(time), "perf_counter": lambda: now[0]}))
    monkeypatch.setattr(worker, "TURN_SECONDS", 0)
    done = run_on(InlineExecutor(), seeds(images, 2, train={"epochs": 6}), tmp_path, overrides=CROWDED).records
    assert now[0] == 4 * 6 * 13 and 0.7 * now[0] < sum(record.seconds for record in done) <= now[0] + 1e-6


@pytest.mark.parametrize("slow", ["checkpoint", "scores"])
def test_a_slow_checkpoint_or_score_holds_up_no_neighbour(images, tmp_path, monkeypatch, slow):
    def held(*arguments, **options):
        if first.acquire(blocking=False):
            waits.append(neighbour_is_done.wait(60))
        return real(*arguments, **options)

    first, neighbour_is_done, waits = threading.Lock(), threading.Event(), []
    owner, name = (CheckpointStorage, "write") if slow == "checkpoint" else (metrics, "logsumexp")
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, held)
    executor = Watched(lambda event: event.kind == "complete" and neighbour_is_done.set())
    run_on(executor, seeds(images, 1, resources={"checkpoint_every": 1e-6}), tmp_path, overrides=CROWDED)
    assert waits == [True]


@pytest.mark.parametrize(("every", "saves"), [("1h", 0), (1e-6, 3)])
def test_checkpoints_go_by_time(images, tmp_path, monkeypatch, every, saves):
    names, write = [], CheckpointStorage.write
    monkeypatch.setattr(CheckpointStorage, "write", lambda *arguments: names.append(arguments[1]) or write(*arguments))
    run_on(InlineExecutor(), study(images, train={"epochs": 3}, resources={"checkpoint_every": every}), tmp_path)
    assert sum(name.endswith(".checkpoint") for name in names) == saves


@pytest.mark.parametrize(("metric", "scored"), [("accuracy", [False, False, True]), ("auc", [True] * 3)])
def test_auc_is_computed_at_the_end_and_where_it_decides(images, tmp_path, monkeypatch, metric, scored):
    calls, areas = [], metrics._auc_values
    monkeypatch.setattr(metrics, "_auc_values", lambda *arguments: calls.append(1) or areas(*arguments))
    (record,) = run_on(InlineExecutor(), study(images, train={"epochs": 3}, metric=metric), tmp_path).records
    assert ["auc" in epoch.scores for epoch in record.curve] == scored and len(calls) == sum(scored)
    assert record.scores["auc"] > 0.6


def interrupting(event):
    if event.trial == 1 and len(event.curve) == 2:
        raise KeyboardInterrupt


def test_an_interrupted_search_can_turn_to_auc_unless_it_goes_by_its_curves(images, tmp_path):
    content = study(images, space={"model.embed_dim": {"choice": [4, 8, 12]}}, resources={"checkpoint_every": 1e-6})
    content["train"]["epochs"] = 3
    with pytest.raises(KeyboardInterrupt):
        run_on(Watched(interrupting), content, tmp_path)
    with pytest.raises(ablate.InputError, match="not all epochs that count were scored by auc"):
        run_on(InlineExecutor(), content, tmp_path, overrides=["metric=auc", "search.early_stopping=true"])
    run = ablate.run_study(content, tmp_path, overrides=["metric=auc"], in_process=True)
    assert (
        run.trials["score"].tolist() == [record.scores["auc"] for record in records(tmp_path)] and len(run.trials) == 3
    )


def test_a_checkpoint_of_another_network_is_not_resumed(images, tmp_path, capsys):
    content = mixed_ablation(images)
    content["ablation"] = {"seeds": 1, "arms": {"plain": {}, "own": content["ablation"]["arms"]["dropout"]}}
    with pytest.raises(KeyboardInterrupt):
        run_on(Watched(interrupting), content, tmp_path, overrides=["resources.checkpoint_every=1e-6"])
    storage, (file,) = CheckpointStorage.at(str(tmp_path), "checkpoints"), tmp_path.glob("checkpoints/*")
    state, first_epoch = torch.load(io.BytesIO(storage.read(file.name))), records(tmp_path)[1].curve[0]
    state["signature"]["sketches"]["outputs"][0] += 1
    torch.save(state, saved := io.BytesIO())
    storage.write(file.name, saved.getvalue())
    again = run_on(InlineExecutor(), content, tmp_path).records[1].curve[0]
    assert again.loss == first_epoch.loss and again.seconds != first_epoch.seconds
    assert "a checkpoint of another network" in capsys.readouterr().err


def test_trials_that_run_out_of_memory_in_a_crowd_end_as_they_do_alone_with_no_retry(images, tmp_path, monkeypatch):
    def tight(trainer):
        if trainer.epoch == 1 and len(executor._worker._active) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return training(trainer)

    content, training = seeds(images, 2, resources={"retries": 0}), Trainer.training
    run_on(InlineExecutor(), content, tmp_path / "alone")
    stand_in.install(monkeypatch)
    monkeypatch.setattr(Trainer, "training", tight)
    executor = Watched((events := []).append)
    run_on(executor, content, tmp_path / "crowd", overrides=CROWDED)
    assert without_timings(tmp_path / "crowd") == without_timings(tmp_path / "alone")
    assert sum(event.kind == "out_of_memory" for event in events) >= 3


def test_after_a_cuda_error_the_worker_blames_nobody_and_must_be_replaced(images, tmp_path, monkeypatch):
    def spoil(event):
        assert not event.is_last
        card.fault = card.fault or (event.kind == "epoch" and "CUDA error: an illegal memory access")

    card = stand_in.install(monkeypatch)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        run_on(Watched(spoil), seeds(images, 2), tmp_path, overrides=CROWDED)
    assert {record.status for record in records(tmp_path)} == {"running"}


def test_a_stream_that_hangs_is_noticed(images, tmp_path, monkeypatch):
    class Impatient(InlineExecutor):
        def poll(self):
            self._worker.require_progress(0.01)
            return super().poll()

    stand_in.install(monkeypatch)
    monkeypatch.setattr(stand_in.Stream, "query", lambda stream: False)
    with pytest.raises(RunFailed, match=r"timed out: no step for 0\.01 s"):
        run_on(Impatient(), study(images), tmp_path)


@pytest.mark.cuda
def test_a_crowd_on_a_real_card_scores_as_trials_do_one_at_a_time(images, tmp_path, capsys):
    on_gpu = ["resources.gpus_per_trial=auto"]
    alone = run_on(InlineExecutor(), mixed_ablation(images), tmp_path / "alone", overrides=on_gpu).records
    crowd = run_on(InlineExecutor(), mixed_ablation(images), tmp_path / "crowd", overrides=on_gpu + CROWDED).records
    assert [r.curve[-1].loss for r in crowd] == pytest.approx([r.curve[-1].loss for r in alone], rel=1e-3)
    assert capsys.readouterr().err.count("without a CUDA graph") == 2, "once in each run, for the model that draws"
