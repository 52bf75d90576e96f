import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from benchmarks import replay
from benchmarks.search import methods, tune
from benchmarks.search.__main__ import main
from benchmarks.search.tables import VARIANTS, load_table, variant


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """150 of a grid's 400 models, with two seeds. Latency goes by `a` and FLOPs by `b`, and accuracy by both."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame([(a, b, c) for a in range(8) for b in range(10) for c in "vwxyz"], columns=list("abc"))
    frame = frame.sample(150, random_state=0).merge(pd.DataFrame({"seed": [0, 1]}), how="cross")
    frame = frame.assign(flops=1000 * 1.4**frame.b * 1.05**frame.a, ms=1.4**frame.a * 1.05**frame.b)
    quirks = rng.normal(0, 0.02, 150).repeat(2)
    final = 0.5 + 0.02 * frame.a + 0.015 * frame.b + 0.03 * (frame.c == "x") + quirks
    for epoch in range(1, 16):
        frame[f"epoch_{epoch}"] = final * (1 - 0.3 / epoch) + rng.normal(0, 0.002, len(frame))
    frame.sample(frac=1, random_state=1).to_csv(path := tmp_path_factory.mktemp("table") / "t.csv", index=False)
    return path


def test_the_replay_names_rows_of_the_file_and_keeps_its_budget(file, capsys):
    replay.main([str(file), "--budget", "4", "--seed", "1", "--json"])
    rows, epochs = np.transpose(json.loads(capsys.readouterr().out))
    frame = pd.read_csv(file)
    assert not frame.iloc[rows].duplicated(list("abc")).any() and 2 == epochs.min() < epochs.max() == 15
    assert 3 < frame.flops[rows] @ epochs / 15 / frame.flops.mean() <= 4


def test_where_early_epochs_tell_pausing_beats_whole_trials(file):
    table = load_table(file)
    ours, whole = (methods.regrets(table, method, range(2), budget=4).mean() for method in ("ours", "whole"))
    assert ours < whole


def test_a_latency_search_beats_a_flops_search_by_latency(file):
    table = load_table(file)
    ours, by_flops = (methods.regrets(table, m, range(2), trials=12, latency="ms").mean() for m in ("ours", "by_flops"))
    assert ours < by_flops


def test_the_naive_peer_keeps_its_budget_and_the_command_prints_it(file, capsys):
    table = load_table(file)
    assert 3.5 < replay.training(table, methods.METHODS["one_epoch"](table, 0, budget=4)) <= 4
    main([str(file), "--budgets", "4", "--methods", "one_epoch", "--seeds", "2", "--worst-tenth"])
    found = [table.regret(replay.finished(table, methods.METHODS["one_epoch"](table, s, budget=4))) for s in (0, 1)]
    mean, error = sum(found) / 2, abs(found[0] - found[1]) / 2
    assert error > 0.01
    assert capsys.readouterr().out.splitlines()[-1] == f"| t, 4 | {mean:.2f} ± {error:.2f} ({max(found):.2f}) |"


def test_a_crowd_starts_blind_and_keeps_its_limits(file):
    table = load_table(file)
    upside_down = replace(table, curves=100 - table.curves)
    first, second = (list(replay.replay(each, 0, trials=16, parallel=8)) for each in (table, upside_down))
    assert len(first) == 16 and first[:8] == second[:8] and first != second
    assert 3 < replay.training(table, replay.replay(table, 0, budget=4, parallel=8)) <= 4


def test_a_crowds_picks_depend_on_the_curves_of_running_trials(file, monkeypatch):
    table = load_table(file)
    hearing = list(replay.replay(table, 0, trials=24, parallel=12))
    monkeypatch.setattr(replay.SearchScheduler, "hear_epoch", lambda scheduler, record: None)
    deaf = list(replay.replay(table, 0, trials=24, parallel=12))
    assert hearing[:12] == deaf[:12] and hearing != deaf


def test_a_pick_asks_for_only_a_few_models(monkeypatch):
    asked, at = [], replay.TableModels.at
    monkeypatch.setattr(replay.TableModels, "at", lambda models, point: asked.append(point) or at(models, point))
    totals = [len(asked) for _ in replay.tasks(load_table("scaled"), 0, trials=12)]
    assert len(totals) == 12 and 1 < np.diff([0, *totals]).max() <= 5


@pytest.mark.parametrize("kind", [kind for kind in VARIANTS if kind != "plain"])
def test_a_variant_changes_the_accuracies_and_roughly_keeps_their_order(kind):
    table = load_table("scaled")
    changed = variant(table, kind).mean_accuracy
    assert np.abs(changed - table.mean_accuracy).mean() > 0.5 and spearmanr(changed, table.mean_accuracy)[0] > 0.8


def test_a_constant_is_chosen_without_the_table_that_judges_it(capsys):
    ratios = pd.DataFrame({"a": [0.1, 1], "b": [1.2, 1], "c": [1.1, 1]}, index=[0.5, 1.0])
    assert tune.left_out(ratios).to_numpy().tolist() == [[1.0, 0.5, 0.5], [1, 1.2, 1.1]]
    tune.main(["flat", "scaled", "--constants", "TREND", "--variants", "plain", "--trials", "6", "--seeds", "1"])
    lower, present, higher = (line.split()[1:] for line in capsys.readouterr().out.splitlines()[2:5])
    assert list(map(float, present)) == [1, 1] and lower != higher


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,seed,flops,epoch_1,epoch_2\nx,0,5,.1,.2\ny,0,6,.1,", [], "epoch_2 is blank in row 1"),
        ("a,seed,flops,epoch_1\nx,0,0,.1\ny,0,6,.1", [], "flops is 0 in row 0"),
        ("a,flops,epoch_1\nx,5,.1", [], "expected a header"),
        ("a,seed,flops,epoch_1", [], "a row per run"),
        ("a,seed,flops,params,ms,epoch_1\nx,0,5,7,0,.1", ["--latency", "ms"], "positive costs; it has params"),
        (None, [], "No such file"),
    ],
)
def test_a_bad_table_is_rejected_in_one_line(text, options, message, tmp_path):
    if text:
        (tmp_path / "t.csv").write_text(text)
    with pytest.raises(SystemExit, match=message) as raised:
        replay.main([str(tmp_path / "t.csv"), "--budget", "2", *options])
    assert "\n" not in str(raised.value)
