import math
import pickle
import subprocess
import sys
import threading

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from ablate import CostAwareSampler, InputError

SPACE = {
    "width": IntDistribution(8, 64, step=8),
    "depth": IntDistribution(1, 16, log=True),
    "block": CategoricalDistribution(["mlp", "attention", "pooling"]),
    "lr": FloatDistribution(1e-4, 1e-1, log=True),
}
SMALL = {"width": IntDistribution(8, 32, step=8), "depth": CategoricalDistribution([4, 1, 2])}


def cost(params):
    return params["width"] ** 2 * params["depth"]


def accuracy(params):
    mistuned = math.log10(params.get("lr", 3e-3) / 3e-3) ** 2
    return 0.9 - cost(params) ** -0.3 - 0.03 * mistuned + 0.05 * (params.get("block") == "attention")


def new_study(space=SPACE, cost=cost, seed=0, **options):
    sampler = CostAwareSampler(space, cost, seed, **options)
    return optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)


def run(study, count, space=SPACE, accuracy=accuracy, cost=cost):
    asked = []
    for _ in range(count):
        trial = study.ask(space)
        study.tell(trial, [accuracy(trial.params), cost(trial.params)])
        asked.append(trial.params)
    return asked


def distinct(asked):
    return len({repr(sorted(params.items())) for params in asked})


def test_starts_from_the_cheapest_model_and_learns_the_free_parameters():
    asked = run(new_study(), 30)
    assert cost(asked[0]) == 64
    assert sum(params["block"] == "attention" for params in asked[15:]) >= 12
    assert np.median([abs(math.log10(params["lr"] / 3e-3)) for params in asked[15:]]) < 0.3  # uniform draws: 0.75
    assert len({cost(params) for params in asked[15:]}) >= 8


def test_the_seed_decides_the_suggestions_whatever_the_unit_of_accuracy():
    first = run(new_study(), 9)
    assert run(new_study(), 9, accuracy=lambda params: 100 * accuracy(params)) == first
    assert run(new_study(seed=1), 9) != first


def test_optimize_gives_what_ask_and_tell_give_and_draws_other_parameters():
    def objective(trial):
        trial.suggest_int("width", 8, 64, step=8)
        trial.suggest_int("depth", 1, 16, log=True)
        trial.suggest_categorical("block", ["mlp", "attention", "pooling"])
        trial.suggest_float("lr", 1e-4, 1e-1, log=True)
        trial.suggest_float("other", 2, 3)
        return accuracy(trial.params), cost(trial.params)

    study = new_study()
    study.optimize(objective, n_trials=7)
    assert [{name: trial.params[name] for name in SPACE} for trial in study.trials] == run(new_study(), 7)
    assert len({trial.params["other"] for trial in study.trials if 2 <= trial.params["other"] <= 3}) == 7


def test_a_pickled_study_goes_on_as_the_original_does():
    study = new_study()
    run(study, 6)
    copy = pickle.loads(pickle.dumps(study))
    assert run(copy, 3) == run(study, 3)


@pytest.mark.parametrize("space", [SPACE, SMALL])
def test_reopening_does_not_replay(space):
    study = new_study(space)
    asked = []
    for _ in range(4):
        asked += run(study, 3, space)
        study.sampler = CostAwareSampler(space, cost, seed=0)
    assert distinct(asked) == 12


def test_every_model_comes_once_and_then_a_feasible_repeat():
    def limited(params):
        return cost(params) if cost(params) <= 1024 else None

    asked = run(new_study(SMALL, limited), 12, SMALL)
    assert distinct(asked[:8]) == distinct(asked) == 8
    assert all(map(limited, asked))


def test_points_of_one_identity_count_as_one():
    def identity(params):
        return min(params["width"], 24), params["block"]

    asked = run(new_study(identity=identity), 10)
    assert len({identity(params) for params in asked[:9]}) == 9


@pytest.mark.parametrize("finished", [0, 12])
def test_running_trials_are_spread_over_cost(finished):
    study = new_study()
    run(study, finished)
    costs = sorted(cost(study.ask(SPACE).params) for _ in range(6))
    assert len(set(costs)) >= 5
    assert costs[-1] > 10 * costs[0]


def test_trials_that_have_suggested_only_one_parameter_do_not_collide():
    study = new_study(SMALL)
    trials = [study.ask() for _ in range(12)]
    widths = [trial.suggest_int("width", 8, 32, step=8) for trial in trials]
    depths = [trial.suggest_categorical("depth", [4, 1, 2]) for trial in trials]
    assert len(set(zip(widths, depths, strict=True))) == 12


def test_threads_do_not_collide():
    together = threading.Barrier(3, timeout=60)

    def objective(trial):
        together.wait()
        trial.suggest_int("width", 8, 32, step=8)
        trial.suggest_categorical("depth", [4, 1, 2])
        return accuracy(trial.params), cost(trial.params)

    study = new_study(SMALL)
    study.optimize(objective, n_trials=12, n_jobs=3)
    assert distinct(trial.params for trial in study.trials) == 12


def test_a_partly_enqueued_trial_is_completed_feasibly():
    study = new_study(cost=lambda params: cost(params) if cost(params) <= 4096 else None)
    run(study, 5)
    for _ in range(3):
        study.enqueue_trial({"width": 64})
    assert [(params["width"], params["depth"]) for params in run(study, 3)] == [(64, 1)] * 3


def test_trials_from_an_earlier_space_are_learnt_from_but_never_priced():
    def strict_cost(params):
        assert params["width"] <= 64 and params["block"] != "conv" and "lr" in params
        return cost(params)

    earlier = {
        "width": IntDistribution(8, 96, step=8),
        "depth": SPACE["depth"],
        "block": CategoricalDistribution(["conv", "pooling", "attention", "mlp"]),
        "dropped": FloatDistribution(0, 1),
    }
    old = optuna.create_study(directions=["maximize", "minimize"], sampler=optuna.samplers.RandomSampler(0))
    run(old, 40, earlier)
    study = new_study(cost=strict_cost)
    study.add_trials(old.trials)
    assert sum(params["block"] == "attention" for params in run(study, 4)) >= 3


@pytest.mark.filterwarnings("ignore:The value nan")
def test_trials_without_a_result_are_not_proposed_again():
    endings = [{"state": TrialState.FAIL}, {"state": TrialState.PRUNED}, {"values": [math.nan, 1]}]
    endings += [{"values": [math.inf, 1]}, {"values": [0.5, 1]}, {"values": [0.5, 1]}, {"values": [0.5, 1]}]
    study = new_study(SMALL)
    for number in range(12):
        study.tell(study.ask(SMALL), **endings[-1 - number % 7])
    assert distinct(trial.params for trial in study.trials) == 12


@pytest.mark.parametrize("ending", ["failed", "pruned", "stopped"])
def test_leaves_a_promising_region_whose_trials_never_finish(ending):
    study = new_study()
    for _ in range(40):
        trial = study.ask(SPACE)
        if trial.params["block"] == "pooling" or trial.params["lr"] > 1e-2:
            trial.set_user_attr("stopped", ending == "stopped")
            study.tell(trial, state=TrialState.FAIL if ending == "failed" else TrialState.PRUNED)
        else:
            study.tell(trial, [accuracy(trial.params), cost(trial.params)])
    assert sum(trial.state != TrialState.COMPLETE for trial in study.trials[20:]) <= 5  # uniform draws: 11


def test_the_accuracy_of_a_stopped_trial_is_not_used():
    def next_after(partial_accuracy):
        study = new_study()
        run(study, 6)
        params = {"width": 16, "depth": 2, "block": "mlp", "lr": 0.05}
        values, marks = [partial_accuracy, cost(params)], {"stopped": True}
        study.add_trial(
            create_trial(state=TrialState.PRUNED, params=params, distributions=SPACE, values=values, user_attrs=marks)
        )
        return run(study, 2)

    assert next_after(0.01) == next_after(0.99)


def test_finds_the_few_feasible_points_of_a_large_space():
    space = {f"x{index}": IntDistribution(1, 10) for index in range(8)}

    def total(params):
        return sum(params.values()) if sum(params.values()) <= 11 else None  # 165 of 100 million

    asked = run(new_study(space, total), 12, space, accuracy=total, cost=total)
    assert distinct(asked) == 12
    assert all(map(total, asked))


def test_a_space_with_no_feasible_point_still_gives_one():
    study = new_study(cost=lambda params: None)
    assert set(study.ask(SPACE).params) == set(SPACE)


def test_constant_cost_is_a_search_for_the_best_accuracy():
    space = {"x": FloatDistribution(-1, 1), "y": FloatDistribution(-1, 1)}

    def closeness(params):
        return -math.hypot(params["x"] - 0.3, params["y"] + 0.4)

    asked = run(new_study(space, lambda params: 5), 25, space, closeness, lambda params: 5)
    assert max(map(closeness, asked)) > -0.06


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_odd_distributions():
    space = {
        "any": CategoricalDistribution([None, True, "a", 2.5, math.nan, [1, 2], {"b": 1}]),
        "step": FloatDistribution(0.1, 0.4, step=0.1),
        "one": CategoricalDistribution(["only"]),
        "fixed": FloatDistribution(2, 2),
    }
    asked = run(new_study(space, lambda params: 1), 28, space, lambda params: 0.5, lambda params: 1)
    assert distinct(asked) == 28
    assert {params["step"] for params in asked} == {0.1, 0.2, 0.3, 0.4}


def test_the_first_trials_show_every_choice():
    space = {name: CategoricalDistribution(list("abcde")) for name in "wxyz"}
    asked = run(new_study(space, lambda params: 1), 5, space, lambda params: ord(params["x"]), lambda params: 1)
    assert sum(len({params[name] for params in asked}) for name in space) >= 19  # uniform draws: 13.4


def test_cost_is_asked_once_a_point_and_after_the_first_suggestion_only_a_few_times():
    priced = []
    study = new_study(cost=lambda params: priced.append(params) or cost(params))
    run(study, 1)
    assert len(priced) < 300
    for _ in range(8):
        before = len(priced)
        run(study, 1)
        assert len(priced) - before <= 4
    assert distinct(priced) == len(priced)


def test_a_long_study_is_still_steered():
    old = optuna.create_study(directions=["maximize", "minimize"], sampler=optuna.samplers.RandomSampler(0))
    run(old, 500)
    study = new_study()
    study.add_trials(old.trials)
    asked = run(study, 4)
    assert all(params["block"] == "attention" and 1e-3 < params["lr"] < 1e-2 for params in asked)


@pytest.mark.parametrize("directions", [["maximize"], ["minimize", "minimize"], ["minimize", "maximize"]])
def test_wrong_directions_are_refused(directions):
    study = optuna.create_study(directions=directions, sampler=CostAwareSampler(SPACE, cost))
    with pytest.raises(InputError, match=r"directions \['maximize', 'minimize'\]"):
        study.ask(SPACE)


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf])
def test_a_cost_that_is_not_positive_is_refused(bad):
    with pytest.raises(InputError, match="positive number or None"):
        new_study(cost=lambda params: bad).ask(SPACE)


def test_imports_neither_torch_nor_ray():
    code = "import sys; from ablate import CostAwareSampler; assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
