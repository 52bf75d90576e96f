import math

import pytest

from benchmarks.recipe import regularising
from benchmarks.recipe import runs as recipe_runs
from benchmarks.recipe import time_to_accuracy as recipe
from benchmarks.recipe.__main__ import main
from benchmarks.recipe.runs import Result


def test_the_command_trains_both_sides(images, capsys, monkeypatch):
    monkeypatch.setattr(recipe, "SEEDS", (0,))
    main([str(images), "--peer-epochs=1", "--processes=1"])
    output = capsys.readouterr().out
    rows = [line.split("|") for line in output.splitlines() if line.startswith(("| timm", "| ablate"))]
    *peers, ours = [float(row[3]) for row in rows]
    assert len(peers) >= 3 and ours > max(peers)
    assert f"reaches {max(peers):.1f}%" in output


@pytest.mark.parametrize(
    ("peers", "verdict"),
    [
        ([50, 55, 52], "reaches 55.0% in 6.0 times less CPU time.\n"),
        ([math.nan, 55, 58, 61, math.nan], "reaches 61.0% in 4.0 times less CPU time.\n"),
        ([55, 50, 45, 61], "reaches 55.0%"),
        ([50, 99, 52], "does not reach 99.0%"),
    ],
)
def test_the_shortest_run_that_reaches_the_peers_best_counts(peers, verdict, capsys, monkeypatch):
    by_rate = {recipe.PEER_RATES[0] * 2**step: accuracy for step, accuracy in enumerate(peers)}
    monkeypatch.setattr(recipe, "peer", lambda folder, epochs, lr: Result(by_rate.get(lr, 10), 120))
    monkeypatch.setattr(recipe, "ours", lambda folder, epochs: Result(40 + 10 * epochs, 10 * epochs))
    recipe.time_to_accuracy("", peer_epochs=4, processes=1)
    assert verdict in capsys.readouterr().out


def test_the_default_recipe_beats_the_old_one_on_data_that_chose_no_constant():
    model, train = {"embed_dim": 8}, {"epochs": 1}
    new = recipe_runs.trial(recipe_runs.digits(), model, train, 0)
    old = recipe_runs.trial(recipe_runs.digits(), model | {"init": "conv_default"}, train | {"optimizer": "adamw"}, 0)
    assert new.accuracy > old.accuracy + 20


def test_each_level_and_auto_get_their_own_keys(capsys, monkeypatch):
    monkeypatch.setattr(regularising, "trial", lambda data, model, train, seed: Result(10 * len(train) + seed, 0))
    regularising.compare_levels("Digits", recipe_runs.digits(), 40)
    assert (
        capsys.readouterr().out
        == "| Digits | 40 | 21.0 ± 1.0 | 41.0 ± 1.0 | 61.0 ± 1.0 | 81.0 ± 1.0 | 31.0 ± 1.0 | crop |\n"
    )
