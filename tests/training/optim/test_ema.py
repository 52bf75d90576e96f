# ruff: noqa: F811 - the fixtures are imported
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from timm.utils import ModelEmaV3
from torch import nn

from ablate.training.optim.ema import WeightAverage
from tests.studies import TINY
from tests.training.loss.test_objective import PLAIN_SGD, by_hand
from tests.training.test_graph import card, dataset, make, trained  # noqa: F401


@pytest.mark.parametrize("decay", [0.5, 0.999])
def test_what_is_scored_is_timms_average_without_the_initial_weights(make, card, dataset, decay):
    model = TINY | {"norm": "batch"}
    trainer, net = make(model, ema=decay, **PLAIN_SGD), make(model, **PLAIN_SGD).net
    history = by_hand(trainer, net, lambda net, x, y: F.cross_entropy(net(x), y, label_smoothing=0.1))
    timms = ModelEmaV3(net)
    for step, state in enumerate(history, 1):
        net.load_state_dict(state)
        timms.decay = 1 - (1 - decay) / (1 - decay**step)
        timms.update(net)
    [(_, logits)], last, *_ = trained(trainer)
    images, _ = next(trainer.batches.evaluate(dataset.val, 999))
    torch.testing.assert_close(trainer.weights(), timms.module.state_dict(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits, timms.module(images).detach(), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(last, history[-1], atol=1e-4, rtol=1e-4, msg="training goes on from its own weights")


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=20), st.floats(0.01, 0.9999))
def test_each_step_counts_by_its_age(values, decay):
    average = WeightAverage(layer := nn.Linear(1, 1), decay, [])
    for value in values:
        layer.bias.data.fill_(value)
        average.update()
    weights = [decay**age for age in reversed(range(len(values)))]
    expected = sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)
    with average.applied():
        assert layer.bias.item() == pytest.approx(expected, abs=1e-4)
    assert layer.bias.item() == pytest.approx(values[-1], abs=1e-6)
