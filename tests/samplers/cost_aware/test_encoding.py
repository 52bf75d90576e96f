import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from ablate.samplers.cost_aware.encoding import Encoding

lows, spans = st.integers(1, 50), st.integers(0, 30)
distributions = st.one_of(
    st.builds(lambda low, span, step: IntDistribution(-low, span * step - low, step=step), lows, spans, lows),
    st.builds(lambda low, span: IntDistribution(low, low + span, log=True), lows, spans),
    st.builds(lambda low, span, log: FloatDistribution(low / 7e3, low / 7e3 + span, log), lows, spans, st.booleans()),
    st.builds(lambda low, span: FloatDistribution(low / 100, (low + 5 * span) / 100, step=0.05), lows, spans),
    st.lists(st.none() | st.integers(0, 5) | st.text(max_size=1), min_size=1, max_size=5).map(CategoricalDistribution),
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.dictionaries(st.sampled_from("abc"), distributions))
def test_draws_and_their_neighbours_are_valid_for_optuna_and_read_back_unchanged(space):
    encoding, rng = Encoding(space), np.random.default_rng(0)
    drawn = encoding.random(10, rng)
    for point in map(tuple, np.r_[drawn, encoding.neighbours(drawn, 10, rng)].tolist()):
        params = encoding.params(point)
        assert all(space[name]._contains(space[name].to_internal_repr(value)) for name, value in params.items())
        assert encoding.point(params) == point


def test_numeric_choices_keep_their_order_and_others_have_none():
    def distances_from_first(choices):
        features = Encoding({"x": CategoricalDistribution(choices)}).features(np.arange(4.0)[:, None])
        return np.linalg.norm(features - features[0], axis=1)

    assert np.argsort(distances_from_first([1, 8, 2, 4])).tolist() == [0, 2, 3, 1]
    assert np.allclose(distances_from_first(["1", "8", "2", "4"]), [0, 1, 1, 1])


def test_a_step_with_rounding_error_is_the_same_point():
    encoding = Encoding({"x": FloatDistribution(0.1, 0.5, step=0.1)})
    assert encoding.point({"x": 0.1 + 0.2}) == encoding.point({"x": 0.3})
    assert not encoding.contains(encoding.point({"x": 0.33}))
    assert not encoding.contains(encoding.point({}))
