"""A search's budget, pauses and costs, under the real loop."""

import random
import time
from collections import Counter
from dataclasses import replace

import pytest
from optuna.samplers import RandomSampler, TPESampler

import ablate
from ablate.errors import InputError
from ablate.execution import stopwatch
from ablate.execution.resources import Machine
from ablate.execution.workers.inline import InlineExecutor
from ablate.plan import survey
from ablate.registry import REFERENCES
from ablate.samplers.cost_aware import candidates
from ablate.schedulers import proposals, search
from ablate.store.folder import RunFolder
from ablate.store.records import Timing
from tests.execution.made_up import MadeUp, by_size, confirm_on, ends, learning, pretend_run, run_on, run_through_halts
from tests.studies import command, records, start, study, wait_for, write_study

SPACE = {
    "model.embed_dim": {"choice": [4, 8, 12, 16]},
    "model.depths": {"choice": [[1], [2], [3]]},
    "model.patch_size": {"choice": [2, 4]},
    "model.block": {"choice": ["spatial_mlp", "pooling"]},
}


@pytest.fixture
def content(images):
    return lambda epochs=15, **settings: study(images, space=SPACE, train={"epochs": epochs}, search=settings)


def pooling_is_worse(record, resources):
    return learning(record, 0.95 - 10 / record.flops**0.5 - 0.1 * (record.model["block"] == "pooling"))


def seconds(snapshot):
    return sum(record.seconds for record in snapshot.records)


@pytest.mark.parametrize("sampler", ["cost_aware", "tpe"])
def test_the_budget_is_of_all_launches_together(content, sampler, tmp_path, capsys):
    """A made-up epoch takes a second."""
    first = pretend_run(content(budget=150, sampler=sampler), tmp_path)
    assert 150 - 15 < seconds(first) <= 150
    assert pretend_run(content(budget=150, sampler=sampler), tmp_path).records == first.records
    assert "done already" in capsys.readouterr().err
    second = pretend_run(content(budget="4m", sampler=sampler), tmp_path)
    assert 240 - 15 < seconds(second) <= 240
    assert all(second.records[record.trial] == record for record in first.records if record.ended)


def test_short_training_chooses_and_full_training_reports(content, tmp_path, capsys):
    pretend_run(content(budget=150), tmp_path, pooling_is_worse)
    run = ablate.load_run(tmp_path)
    paused, complete = (run.trials[run.trials["status"] == status] for status in ("paused", "complete"))
    assert len(paused) > 3 and paused["score"].isna().all() and not paused["pareto"].any()
    assert (complete["epochs"] == 15).all() and (paused["epochs"] < 15).all()
    assert (complete["model.block"] == "pooling").mean() < (paused["model.block"] == "pooling").mean()
    assert f"{len(paused)} trials are paused" in command(capsys, "table", tmp_path)
    assert len(run.optuna_study.best_trials) == len(run.front) and run.figures


def test_without_a_budget_every_trial_is_whole(content, tmp_path):
    assert Counter(r.status for r in pretend_run(content(trials=8), tmp_path).records) == {"complete": 8}


def test_paused_trials_are_finished_once_the_study_no_longer_pauses(content, tmp_path):
    started = len(pretend_run(content(budget=100), tmp_path).records)
    assert Counter(r.status for r in pretend_run(content(trials=started), tmp_path).records) == {"complete": started}


def test_only_so_many_paused_trials_keep_a_checkpoint(content, tmp_path, monkeypatch):
    def counting(record, resources):
        kept.append(len(list(tmp_path.glob("checkpoints/**/*.checkpoint"))))
        return by_size(record, resources)

    kept = []
    monkeypatch.setattr(search, "MOST_PAUSED", 4)
    statuses = Counter(r.status for r in pretend_run(content(budget=200), tmp_path, counting, at_once=2).records)
    assert 4 <= max(kept) <= 4 + 2 and statuses["paused"] <= 4 < statuses["stopped"]


@pytest.mark.parametrize("seed", range(2))
def test_halts_at_random_moments_train_no_epoch_twice(content, seed, tmp_path):
    snapshot, halts, trained = run_through_halts(content(budget=120), tmp_path, pooling_is_worse, 0.04, seed)
    assert halts and max(trained.values()) == 1 and 120 - 15 < seconds(snapshot) <= 120
    assert {record.status for record in snapshot.records} == {"complete", "paused"}


@pytest.mark.slow
def test_kills_lose_nothing_and_a_trial_that_paused_equals_one_that_never_did(images, tmp_path):
    space = {"model.embed_dim": {"choice": [4, 8]}, "train.lr": {"choice": [1e-6, 1e-5, 1e-4, 1e-2, 2e-2]}}
    whole = study(images, space=space, train={"epochs": 4, "flip": True}, search={"trials": 10, "sampler": "random"})
    file = write_study(tmp_path / "study.yaml", whole | {"search": whole["search"] | {"early_stopping": True}})
    out, rng, ended = tmp_path / "killed", random.Random(0), {}
    for paused in (1, 2):
        driver = start(file, "--out", out, "--in-process", log=tmp_path / "log")
        wait_for(lambda least=paused: sum(r.status == "paused" for r in records(out)) >= least, driver)
        time.sleep(rng.uniform(0, 0.1))
        driver.kill()
        driver.communicate()
        ended |= {record.trial: record for record in records(out) if record.ended}
    found = run_on(InlineExecutor(), file, out).records
    assert len(found) == 10 and all(found[trial] == record for trial, record in ended.items())
    assert len(list(out.glob("checkpoints/**/*.checkpoint"))) == sum(record.status == "paused" for record in found) > 0
    finished, calm = (
        {
            r.key: RunFolder(folder).weights_file(r.trial).read_bytes()
            for r in run_on(InlineExecutor(), whole, folder).records
        }
        for folder in (out, tmp_path / "calm")
    )
    assert finished == calm


def test_tpe_is_multivariate_and_rejected_points_use_none_of_its_random_start(content, tmp_path, monkeypatch):
    def noting(*arguments):
        made.append(sampler := make_sampler(*arguments))
        return sampler

    made, make_sampler = [], proposals.make_sampler
    monkeypatch.setattr(proposals, "make_sampler", noting)
    pretend_run(content(1, sampler="tpe", trials=40, max_flops="20k"), tmp_path, at_once=1)
    assert [type(sampler) for sampler in made[:11]] == [RandomSampler] * 10 + [TPESampler]
    assert made[10]._multivariate


def test_the_front_and_confirm_follow_parameters(content, tmp_path):
    pretend_run(content(1, trials=48, cost="params", sampler="random"), tmp_path)
    trials = ablate.load_run(tmp_path).trials
    pairs = set(zip(trials.params, trials.score, strict=True))
    front = {(p, s) for p, s in pairs if not any(q <= p and t >= s for q, t in pairs - {(p, s)})}
    assert trials["pareto"].tolist() == [pair in front for pair in zip(trials.params, trials.score, strict=True)]
    assert 1 < len(front) < len(trials)
    confirmed = [record for record in confirm_on(MadeUp(), tmp_path, 1).records if record.phase == "confirm"]
    assert sorted(record.params for record in confirmed) == sorted(trials.params[trials.pareto])


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Here a block takes a millisecond, whatever its FLOPs. Holds the trials that were running at each timing."""

    def timing_of(net, images):
        beside.append(sum(record.status == "running" for record in records(tmp_path / "run")))
        milliseconds = sum(stage.depth for stage in net.architecture.stages)
        return Timing(median_ms=milliseconds, p95_ms=milliseconds, images_per_second=1)

    beside = []
    monkeypatch.setattr(stopwatch, "timing_of", timing_of)
    return beside


@pytest.mark.parametrize("sampler", ["cost_aware", "tpe"])
def test_a_latency_search_times_alone_and_keeps_its_limit(content, sampler, timed, tmp_path, capsys):
    settings = {"cost": "latency", "max_latency": "2.5ms", "sampler": sampler}
    pretend_run(content(1, trials=20, **settings), tmp_path / "run")
    run = ablate.load_run(tmp_path / "run")
    assert timed and not any(timed)
    assert len(run.trials) == 20 and run.trials["latency_ms"].tolist() == [d[0] for d in run.trials["model.depths"]]
    assert run.trials["latency_ms"].max() == 2
    assert set(run.front["score"]) == set(run.trials.groupby("latency_ms")["score"].max())
    assert "2 ms" in command(capsys, "table", run.path)
    before = len(timed)
    pretend_run(content(1, trials=20, **settings), tmp_path / "run")
    assert len(timed) == before, "timings are kept"
    pretend_run(content(1, trials=2, **settings | {"max_latency": 1.5}), tmp_path / "run")
    assert set(ablate.load_run(tmp_path / "run").trials["latency_ms"]) == {1}


def test_a_latency_that_no_model_meets_is_refused_before_anything_is_written(content, timed, tmp_path):
    with pytest.raises(InputError, match=r"search\.max_latency: no model fits; the fastest found takes 1 ms"):
        pretend_run(content(max_latency="500us"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "at_once"),
    [
        ({"budget": 75}, 40),
        ({"budget": 28}, 8),
        ({"budget": 45, "sampler": "tpe"}, 16),
        ({"budget": 3, "epochs": 1}, 16),
    ],
)
def test_many_workers_keep_the_budget_and_finish_a_model(content, settings, at_once, tmp_path):
    snapshot = pretend_run(content(**settings), tmp_path, at_once=at_once, machine=Machine(64))
    assert seconds(snapshot) <= settings["budget"] and "complete" in {record.status for record in snapshot.records}


def test_a_budget_below_one_training_still_gives_one_model(content, tmp_path):
    assert [record.status for record in pretend_run(content(budget=5), tmp_path).records] == ["complete"]


def paced(seconds_of):
    def behaviour(record, resources):
        for event in by_size(record, resources):
            curve = [epoch.model_copy(update={"seconds": seconds_of(record, epoch.epoch)}) for epoch in event.curve]
            yield replace(event, curve=curve)

    return behaviour


def test_a_slow_first_epoch_does_not_end_the_search(content, tmp_path):
    behaviour = paced(lambda record, epoch: 15 if (record.trial, epoch) == (0, 1) else 1)
    assert 85 < seconds(pretend_run(content(20, budget=100), tmp_path, behaviour)) <= 100


def test_a_factor_that_changes_only_the_time_is_priced(content, tmp_path):
    batches = content(budget=200) | {"space": SPACE | {"train.batch_size": {"choice": [8, 64]}}}
    snapshot = pretend_run(batches, tmp_path, paced(lambda record, _: 64 / record.train["batch_size"]), at_once=1)
    assert seconds(snapshot) <= 200 and sum(record.status == "complete" for record in snapshot.records) > 3


def test_trials_that_spend_nothing_end_the_search(content, tmp_path):
    def behaviour(record, resources):
        return ends(record, "diverged") if record.trial else by_size(record, resources)

    endless = content(budget=100) | {"space": {"train.lr": {"low": 0.001, "high": 0.1}}}
    found = Counter(record.status for record in pretend_run(endless, tmp_path, behaviour, at_once=1).records)
    assert found == {"complete": 1, "diverged": 16}


def test_failures_among_the_cheapest_models_do_not_end_the_search(content, tmp_path):
    def behaviour(record, resources):
        return ends(record, "crashed", "too small") if record.flops < 17_000 else by_size(record, resources)

    assert "complete" in {record.status for record in pretend_run(content(budget=100), tmp_path, behaviour).records}


def test_a_time_limit_that_leaves_only_paused_trials_is_no_error(content, tmp_path, capsys):
    assert {r.status for r in pretend_run(content(budget=900, time_limit=1e-6), tmp_path).records} == {"paused"}
    assert "The same command carries on" in capsys.readouterr().err


def test_a_time_limit_that_drops_the_last_pick_is_told(content, tmp_path, capsys):
    assert len(pretend_run(content(1, trials=2, time_limit=1e-6), tmp_path).records) == 1
    said = capsys.readouterr().err
    assert "The same command carries on" in said and "exhausted" not in said


HIDDEN_LAYER = """\
from torch import nn

class Net(nn.Sequential):
    built = []

    def __init__(self, num_classes, in_chans, width=8, ratio=1.0, deep=True):
        self.built.append(width)
        hidden = round(width * ratio) if deep else 1
        super().__init__(nn.Flatten(), nn.Linear(256 * in_chans, hidden), nn.Linear(hidden, num_classes))
"""


@pytest.fixture
def own_search(images, tmp_path, monkeypatch):
    """Over a user's network of 266 FLOPs for each hidden unit. Gives the records, and how many networks were built."""
    (tmp_path / "hidden.py").write_text(HIDDEN_LAYER)
    monkeypatch.chdir(tmp_path)

    def run(space, **settings):
        space = {f"model.args.{name}": factor for name, factor in space.items()}
        content = study(images, space=space, train={"epochs": 1}, search=settings)
        snapshot = pretend_run(content | {"model": {"factory": "hidden.py:Net"}}, tmp_path / "run")
        return snapshot.records, len(REFERENCES["hidden.py:Net"].factory.built)

    return run


@pytest.mark.parametrize("sampler", ["cost_aware", "random"])
def test_a_narrow_band_of_costs_is_searched_whole_from_one_known_model(own_search, sampler, monkeypatch):
    monkeypatch.setattr(survey, "FEW_BUILT", 1)
    monkeypatch.setattr(survey, "MOST_BUILT", 1)
    limits = {"min_flops": 266 * 100, "max_flops": 266 * 103}
    found, _ = own_search({"width": {"low": 1, "high": 120}}, trials=9, sampler=sampler, **limits)
    assert sorted(record.flops for record in found) == [266 * width for width in range(100, 104)]


def test_a_range_that_lies_beyond_the_limit_is_not_built_point_by_point(own_search, monkeypatch):
    monkeypatch.setattr(survey, "MOST_BUILT", 30)
    monkeypatch.setattr(candidates, "_SCAN", 2000)
    monkeypatch.setattr(candidates, "_DOUBTING_ROUNDS", 1)
    space = {"deep": {"choice": [False, True]}, "ratio": {"low": 1.0, "high": 3.0, "when": {"model.args.deep": True}}}
    found, built = own_search(space, trials=3, max_flops=1000)
    assert [record.flops for record in found] == [266] and built < 500


def test_a_latency_that_only_the_cheapest_corner_meets_is_searched_whole(own_search, monkeypatch):
    def timing_of(net, images):
        units = sum(parameter.numel() for parameter in net.parameters()) // 267
        return Timing(median_ms=units, p95_ms=units, images_per_second=1)

    monkeypatch.setattr(stopwatch, "timing_of", timing_of)
    found, _ = own_search({"width": {"low": 1, "high": 5000}}, trials=9, max_latency=4.5)
    assert sorted(record.flops for record in found) == [266 * width for width in (1, 2, 3, 4)]
