"""Which models must never be frozen into a graph, and which only look as if they must not."""

# ruff: noqa: F811 - the fixtures are imported
import functools
import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from ablate.training.python_dependence import StepTracer
from ablate.usercode.plugins import find_plugin, load_plugins
from tests.studies import ROOT, TINY
from tests.training.test_graph import Plain, assert_agree, card, dataset, make, trained  # noqa: F401


def varying(vary, **attributes):
    """Each attribute is made anew for each network."""

    def build():
        net = type("Net", (Plain,), {"vary": vary})()
        for name, make_value in attributes.items():
            setattr(net, name, make_value())
        return net

    return build


CALLS = 0
HISTORY = []


def with_a_counter(self, x):
    self.steps += 1
    return x * (self.steps > 9)


def with_a_global(self, x):
    global CALLS
    CALLS += 1
    return x * (CALLS > 0)


def with_a_global_list(self, x):
    HISTORY.append(None)
    return x


def with_a_class_counter(self, x):
    type(self).calls = getattr(type(self), "calls", 0) + 1
    return x * (self.calls > 9)


def with_a_closure():
    def count():
        nonlocal calls
        calls += 1
        return calls

    calls = 0
    return count


def with_a_moving_mean(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
    return x - self.mean


def with_a_cache_by_batch_size(self, x):
    if len(self.ones) != len(x):
        self.ones = torch.ones(len(x), 1)
    return x * self.ones


def with_new_data(self, x):
    self.head.weight.data = self.head.weight.data.renorm(2, 0, 0.5)
    return x


def with_a_counter_on_a_weight(self, x):
    self.head.weight.calls = getattr(self.head.weight, "calls", 0) + 1
    return x * (self.head.weight.calls > 9)


@functools.lru_cache(maxsize=1)
def ramp(count, device):
    return torch.linspace(0.5, 1, count, device=device)[:, None]


class Unfreezes(Plain):
    def train(self, mode=True):
        self.hidden.weight.requires_grad_(self.hidden.weight.requires_grad ^ mode)
        return super().train(mode)


class CountsEpochs(Plain):
    epochs = 0

    def train(self, mode=True):
        self.epochs += mode
        return super().train(mode)

    def vary(self, x):
        return x * self.epochs


class RandomGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (random.random() > 0.01)


NOT_TO_BE_CAPTURED = {
    "a rare branch": (varying(lambda self, x: x * 0 if random.random() < 0.01 else x), "draws from Python's `random`"),
    "numpy": (varying(lambda self, x: x * (np.random.rand() > 0.01)), "draws from NumPy's `random`"),
    "in the backward pass": (varying(lambda self, x: RandomGradient.apply(x)), "draws from Python's `random`"),
    "own Random": (varying(lambda self, x: x * (self.rng.random() > 0.01), rng=lambda: random.Random(0)), "`rng`"),
    "own Generator": (
        varying(lambda self, x: x * (self.rng.random() > 0.01), rng=lambda: np.random.default_rng(0)),
        "`",
    ),
    "own torch Generator": (
        varying(lambda self, x: x * torch.rand(12, generator=self.rng), rng=lambda: torch.Generator().manual_seed(0)),
        "`rng`",
    ),
    "fresh entropy": (varying(lambda self, x: x * (len(os.urandom(1)) > 0)), "makes a random generator"),
    "the clock": (varying(lambda self, x: x * (time.time() > 0)), "reads the clock"),
    "a counter": (varying(with_a_counter, steps=int), "changes `steps`"),
    "a global": (varying(with_a_global), "changes `CALLS`"),
    "a global list": (varying(with_a_global_list), "changes `HISTORY`"),
    "a class's counter": (varying(with_a_class_counter), "changes `calls`"),
    "a closure": (varying(lambda self, x: x * (self.count() > 9), count=with_a_closure), "changes `calls`"),
    "itertools": (varying(lambda self, x: x * (next(self.n) > 9), n=itertools.count), "changes `n`"),
    "a generator": (varying(lambda self, x: x * (next(self.n) > 9), n=lambda: (i for i in range(999))), "changes"),
    "a rebound tensor": (varying(with_a_moving_mean, mean=lambda: torch.zeros(())), "changes `mean`"),
    "a cache": (varying(with_a_cache_by_batch_size, ones=lambda: torch.ones(1, 1)), "changes `ones`"),
    "new data": (varying(with_new_data), "changes `weight`"),
    "a weight's attribute": (varying(with_a_counter_on_a_weight), "changes `calls`"),
    "system entropy": (varying(lambda self, x: x * (self.rng.random() < 2), rng=random.SystemRandom), "changes `rng`"),
    "an LRU cache": (varying(lambda self, x: x * ramp(len(x), x.device)), "changes"),
    "unfreezing": (Unfreezes, "changes `weight`"),
    "epochs": (CountsEpochs, "changes `epochs`"),
    "item": (
        varying(lambda self, x: x / x.abs().max().item()),
        "reads a tensor's values (test_python_dependence.py, line",
    ),
    "a tensor's truth": (varying(lambda self, x: x * 0 if torch.rand(()) < 0.3 else x), "reads a tensor's values"),
    "tolist": (varying(lambda self, x: x / max(x[0].tolist())), "reads a tensor's values"),
    "a mask": (varying(lambda self, x: x - x[x > 0].mean()), "a shape that depends on a tensor's values"),
    "a list": (varying(lambda self, x: x * torch.tensor([1.0] * 12)), "makes a tensor from Python's values"),
    "a cumulative mean": (
        varying(lambda self, x: self.norm(x), norm=lambda: nn.BatchNorm1d(12, momentum=None)),
        "reads a tensor's values",
    ),
}


@pytest.mark.parametrize("kind", NOT_TO_BE_CAPTURED)
def test_a_model_that_depends_on_python_is_found_and_trains_as_it_does_eagerly(make, card, kind, capsys):
    model, reason = NOT_TO_BE_CAPTURED[kind]
    assert_agree(make, model, replays=False, tolerance=1e-6)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Training without a CUDA graph") and reason in line
    assert card.captures == (kind in ("a cache", "an LRU cache", "unfreezing", "epochs")), (
        "those change only between epochs"
    )


def test_work_and_changing_numbers_on_the_host_are_found():
    """The meta device stands for a card, as on a CPU nothing is elsewhere."""
    net, images = Plain().to("meta"), torch.empty(2, 256, device="meta")
    net.temperature = torch.tensor(1.0)
    tracer = StepTracer(net, images.device)
    tracer.watch(lambda: net(images) / net.temperature)
    assert not tracer.reason and not tracer.change()
    net.temperature *= 0.9
    assert "changes `temperature`" in tracer.change()
    for on_host in (lambda: net(images) * torch.rand(()), lambda: net(images) * torch.ones(10).to("meta")):
        (tracer := StepTracer(net, images.device)).watch(on_host)
        assert "computes on the CPU" in tracer.reason


def test_a_plugins_mixer_keeps_its_graph(make, card):
    load_plugins([find_plugin("gated_mixer.py", ROOT / "search_spaces")])
    assert_agree(make, TINY | {"block": "gated"}, epochs=3, tolerance=1e-5)


def counting_on_the_device(self, x):
    return x * self.steps.add_(1).clamp(max=9)


def filling_a_cache_once(self, x):
    return x * self.cache.setdefault("scale", torch.full((12,), 0.5))


@pytest.mark.parametrize(
    "model",
    [
        varying(lambda self, x: self.drop(x) + torch.randn_like(x) * self.training, drop=nn.Dropout),
        varying(counting_on_the_device, steps=lambda: torch.zeros(())),
        varying(filling_a_cache_once, cache=dict),
        varying(lambda self, x: torch.where(torch.rand(()) < 0.3, 0, x) if self.training else x),
        varying(
            lambda self, x: x, unused=lambda: nn.Linear(2, 2), frozen=lambda: nn.Linear(2, 2).requires_grad_(False)
        ),
    ],
)
def test_a_model_that_varies_only_on_the_device_is_replayed(make, card, model):
    assert_agree(make, model, tolerance=1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [kind for kind in NOT_TO_BE_CAPTURED if "torch" not in kind and "cache" not in kind])
def test_a_real_card_finds_the_models_that_depend_on_python(make, kind):
    if kind == "a list":
        pytest.skip("its tensor is on the CPU")
    torch.cuda.init()
    trained(trainer := make(NOT_TO_BE_CAPTURED[kind][0], graphs=True, device="cuda"))
    assert not trainer.replayer.is_replaying
