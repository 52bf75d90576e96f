import json

import numpy as np
import pandas as pd
import pytest

from benchmarks import replay, search
from benchmarks.search.tables import load_table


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
    ours, whole = (search.regrets(table, method, range(2), budget=4).mean() for method in ("ours", "whole"))
    assert ours < whole


def test_a_latency_search_beats_a_flops_search_by_latency(file):
    table = load_table(file)
    ours, by_flops = (search.regrets(table, m, range(2), trials=12, latency="ms").mean() for m in ("ours", "by_flops"))
    assert ours < by_flops


def test_the_naive_peer_keeps_its_budget_and_the_command_prints_it(file, capsys):
    table = load_table(file)
    assert 3.5 < replay.training(table, search.METHODS["one_epoch"](table, 0, budget=4)) <= 4
    search.main([str(file), "--budgets", "500", "--methods", "one_epoch", "--seeds", "2"])
    assert capsys.readouterr().out.splitlines()[-1] == "| t, 500 | 0.00 ± 0.00 |"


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
