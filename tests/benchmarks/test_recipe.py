import math

import pytest
import torch

from benchmarks import recipe, recipe_runs
from benchmarks.recipe_runs import Result


@pytest.fixture(autouse=True)
def threads_put_back():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_the_command_trains_both_sides(images, capsys, monkeypatch):
    monkeypatch.setattr(recipe, "SEEDS", (0,))
    recipe.main([str(images), "--peer-epochs=1", "--processes=1"])
    output = capsys.readouterr().out
    accuracies = [float(line.split("|")[3]) for line in output.splitlines() if line.startswith(("| timm", "| ablate"))]
    assert len(accuracies) == 4 and accuracies[3] > max(accuracies[:3])
    assert f"reaches {max(accuracies[:3]):.1f}%" in output


@pytest.mark.parametrize(
    ("peers", "verdict"),
    [
        ([50, 55, 52], "reaches 55.0% in 6.0 times less CPU time.\n"),
        ([math.nan, 55, 61], "reaches 61.0% in 4.0 times less CPU time.\nThe peer's best rate is at an edge"),
        ([50, 99, 52], "does not reach 99.0%"),
    ],
)
def test_the_shortest_run_that_reaches_the_peers_best_counts(peers, verdict, capsys, monkeypatch):
    monkeypatch.setattr(recipe, "peer", lambda folder, epochs, lr: Result(peers[recipe.PEER_RATES.index(lr)], 120))
    monkeypatch.setattr(recipe, "ours", lambda folder, epochs: Result(40 + 10 * epochs, 10 * epochs))
    recipe.time_to_accuracy("", peer_epochs=4, processes=1)
    assert verdict in capsys.readouterr().out


def test_the_default_recipe_beats_the_old_one_on_data_that_chose_no_constant():
    model, train = {"embed_dim": 8}, {"epochs": 1}
    new = recipe_runs.trial(recipe_runs.digits(), model, train, 0)
    old = recipe_runs.trial(recipe_runs.digits(), model | {"init": "conv_default"}, train | {"optimizer": "adamw"}, 0)
    assert new.accuracy > old.accuracy + 20
