import json

import numpy as np
import optuna
import pytest

from benchmarks.samplers import main, median_regret, replay, suggestion_seconds
from benchmarks.search.tables import load_table


@pytest.fixture
def curves_file(tmp_path):
    lines = ["model.shift,model.embed_dim,seed,flops,params,epoch_1,epoch_2"]
    lines += [
        f"{shift},{width},{seed},{width * price},7,0.1,{width / 100 + price / 10 + seed / 50}"
        for seed in (0, 1)
        for shift, price in (("pad", 2), ("none", 1))
        for width in (8, 16, 24)
    ]
    path = tmp_path / "ours.csv"
    path.write_text("\n".join(lines))
    return path


def test_reads_learning_curves(curves_file):
    table = load_table(curves_file)
    params = {"model.shift": "pad", "model.embed_dim": 16}
    assert table.distributions["model.embed_dim"].choices == (8, 16, 24)
    assert table.cost(params) == 32
    assert np.allclose(table.curves[table.row(params)], [[10, 36], [10, 38]])


def test_takes_as_many_runs_of_each_model_and_refuses_a_repeated_one(curves_file):
    text, _, last = curves_file.read_text().rpartition("\n")
    curves_file.write_text(text)
    assert load_table(curves_file).curves.shape[1:] == (1, 2)
    curves_file.write_text("\n".join([text, last, last]))
    with pytest.raises(ValueError, match="exactly one row"):
        load_table(curves_file)


def test_reads_nas_bench_macro(tmp_path):
    path = tmp_path / "macro.json"
    path.write_text(
        json.dumps({"01": {"test_acc": [80, 81, 85], "flops": 9}, "00": {"test_acc": [1, 2, 3], "flops": 4}})
    )
    table = load_table(path)
    row = table.row({"layer_0": "0", "layer_1": "1"})
    assert (table.mean_accuracy[row], table.flops[row]) == (82, 9)


@pytest.mark.parametrize("tried", [[], [5, 900, 333, 70], range(972)])
def test_regret_equals_a_naive_loop(tried):
    table = load_table("flat:1")
    means, flops = table.curves[:, :, -1].mean(axis=1), table.flops
    gaps = [
        means[flops <= budget].max() - max((means[row] for row in tried if flops[row] <= budget), default=means.min())
        for budget in np.geomspace(np.percentile(flops, 1), flops.max(), 200)
    ]
    assert table.regret(tried) == pytest.approx(np.mean(gaps))


@pytest.mark.filterwarnings("ignore:PartialFixedSampler")
def test_repeats_are_free_even_for_a_sampler_that_only_repeats(curves_file):
    table = load_table(curves_file)
    stuck = optuna.samplers.PartialFixedSampler({"model.shift": "pad"}, optuna.samplers.RandomSampler(0))
    assert sorted(replay(table, stuck, trials=10, seed=0)) == list(range(6))


@pytest.mark.parametrize("kind", ["cells", "scaled"])
def test_cost_aware_beats_tpe(kind):
    table = load_table(f"{kind}:7")
    assert median_regret(table, "cost_aware", 25, range(2))[-1] < median_regret(table, "tpe", 25, range(2))[-1]


def test_the_command_prints_a_table_and_writes_the_plot(curves_file, tmp_path, capsys):
    main(["regret", str(curves_file), "--trials", "1", "--seeds", "1", "--plot", str(tmp_path / "regret.html")])
    # We start with the cheapest, at 19 points. The best within 16, 24, 32 and 48 FLOPs have 29, 35, 37 and 45.
    budgets = np.geomspace(np.percentile([8, 16, 16, 24, 32, 48], 1), 48, 200)
    regret = np.array([19, 29, 35, 37, 45])[np.searchsorted([16, 24, 32, 48], budgets, side="right")].mean() - 19
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 + 4 and lines[-1] == f"| ours | cost_aware | {regret:.3f} |"
    assert '"name":"cost_aware"' in (tmp_path / "regret.html").read_text()


def test_times_each_suggestion():
    assert len(suggestion_seconds(6, 2, lambda params: params["embed_dim"] * 1e4)) == 2
