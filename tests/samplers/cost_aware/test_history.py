import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.samplers.cost_aware.history import Batch, History, TrialState


def note(history, number, state, log_cost, accuracy):
    model = Batch(np.array([[float(number)]]), np.array([[log_cost]]), np.array([log_cost]))
    history.note(number, model, state, [accuracy] if state is TrialState.COMPLETE else [])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(TrialState)), max_size=30))
def test_holds_each_trials_latest_state(notes):
    history = History(1, 1, 1)
    for number, state in notes:
        note(history, number, state, 0.0, 0.5)
    trials = history.most_telling(np.random.default_rng(0))
    assert list(zip(trials.numbers, trials.states, strict=True)) == list(dict(notes).items())
    assert np.array_equal(np.isfinite(trials.curves[:, 0]), trials.states == TrialState.COMPLETE)


def test_a_long_history_is_cut_to_a_part_with_the_front_the_newest_and_every_paused_trial():
    history, rng = History(1, 1, 1), np.random.default_rng(0)
    states = [TrialState.PAUSED if number % 20 == 0 else TrialState.COMPLETE for number in range(2000)]
    log_costs, accuracies = rng.random((2, 2000))
    for number, state in enumerate(states):
        note(history, number, state, log_costs[number], accuracies[number])
    scored = np.array(states) == TrialState.COMPLETE
    front = [
        n for n in np.flatnonzero(scored) if accuracies[n] == accuracies[scored & (log_costs <= log_costs[n])].max()
    ]
    kept = set(history.most_telling(rng).numbers)
    assert len(kept) < 300 and kept >= {*front, *range(1990, 2000), *range(0, 2000, 20)}
