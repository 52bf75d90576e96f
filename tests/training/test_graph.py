"""Replayed training against eager training, with the stand-in for a card's graphs, and on a real card."""

import functools
import io
import itertools
import os
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from ablate.data.dataset import open_dataset
from ablate.models.families import architecture_of
from ablate.study.data import DataSpec
from ablate.study.factories import registered_reference
from ablate.study.plugins import find_plugin, load_plugins
from ablate.study.train import OPTIMIZERS, TrainSpec
from ablate.training import lanes
from ablate.training.batches.batches import Batches
from ablate.training.optim import optimisers
from ablate.training.python_dependence import Watcher
from ablate.training.step import Step
from ablate.training.trainer import Execution, Trainer
from tests.studies import ROOT, TINY
from tests.training import stand_in

AUGMENTATIONS = [
    {"crop": "pad"},
    {"crop": "resized"},
    {"flip": True},
    {"randaugment": 7},
    {"erasing": 0.5},
    {"mixup": 0.8},
    {"cutmix": 1},
]
EVERYTHING = {key: value for each in AUGMENTATIONS for key, value in each.items()}
STEPS = 6  # an epoch's whole batches; a short one follows


@pytest.fixture(scope="module")
def dataset(images):
    dataset = open_dataset(DataSpec(source=str(images), image_size=16, fraction=0.25))
    uneven = np.flatnonzero(np.arange(100) % 10 + dataset.train.labels > 0)
    assert STEPS * 16 < len(uneven) < (STEPS + 1) * 16 - 1
    return dataset.__class__(**vars(dataset) | {"train": dataset.train.take(uneven)})


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr("ablate.training.batches.batches.CPU_CHUNK_BYTES", 4 * 16 * 1200)  # 4 steps, and then 2
    return stand_in.install(monkeypatch)


@pytest.fixture
def make(dataset):
    def make(model=TINY, *, graphs, passes=1, compile="never", state=None, device="cpu", **recipe):
        if callable(model):
            architecture = SimpleNamespace(uses_outside_code=True, build=lambda _: model())
        else:
            architecture = architecture_of(model, 16, 1, 10)
        recipe, lane = TrainSpec(**{"epochs": 2, "batch_size": 16, "lr": 2e-3} | recipe), lanes.CudaLane(0)
        with lane.entered():
            trainer = Trainer(
                architecture, recipe, 0, Batches(dataset, device), Execution(passes, compile, graphs, 0, lane)
            )
            if state:
                trainer.restore(torch.load(io.BytesIO(state), weights_only=True))
        return trainer

    return make


def trained(trainer, until=None):
    """Each epoch's loss and logits, and the last state."""
    history = []
    while trainer.epoch < (until or trainer.recipe.epochs):
        history.append((trainer.train_epoch(), torch.tensor(trainer.predict(trainer.batches.dataset.val))))
    state = trainer.state()
    return history, state["net"], state["optimizer"]["state"], state["scaler"]


def assert_agree(make, *arguments, replays=True, tolerance=0, **options):
    replayed = make(*arguments, graphs=True, **options)
    found = trained(replayed)
    expected = trained(make(*arguments, graphs=False, **options))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert replayed.replayer.is_replaying == replays


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimiser_trains_alike_across_scoring_a_pause_and_a_resume(make, card, optimizer):
    recipe = {"model": TINY | {"drop_path": 0.2}, "optimizer": optimizer, "head_lr_factor": 3, "epochs": 3}
    paused, saved = make(graphs=True, **recipe), io.BytesIO()
    history, *_ = trained(paused, until=2)
    assert (card.captures, card.replays) == (1, 2 * STEPS - 1)
    torch.save(paused.state(), saved)
    rest, *state = trained(make(graphs=True, state=saved.getvalue(), **recipe))
    assert (card.captures, card.replays) == (2, 3 * STEPS - 2)
    torch.testing.assert_close((history + rest, *state), trained(make(graphs=False, **recipe)), atol=0, rtol=0)


class Probabilities(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(256, num_classes)
        self.table = nn.Parameter(torch.zeros(1, 256))

    def forward(self, x):
        return {"features": x, "scores": super().forward(x.flatten(1) + self.table).softmax(1).squeeze()}


def of_torchvision(num_classes):
    import torchvision

    net = torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 8, dropout=0.1, num_classes=num_classes)
    net.conv_proj = nn.Conv2d(1, 8, 8, 8)
    return net


@pytest.mark.parametrize("factory", [Probabilities, of_torchvision])
def test_a_probed_model_keeps_its_graph_and_resumes_exactly(make, card, factory):
    recipe = {"model": {"factory": registered_reference(factory)}, "head_lr_factor": 3}
    paused, saved = make(graphs=True, **recipe), io.BytesIO()
    history, *_ = trained(paused, until=1)
    torch.save(paused.state(), saved)
    rest, *state = trained(resumed := make(graphs=True, state=saved.getvalue(), **recipe))
    assert paused.replayer.is_replaying and resumed.replayer.is_replaying and resumed.state()["python"] == []
    torch.testing.assert_close((history + rest, *state), trained(make(graphs=False, **recipe)), atol=0, rtol=0)


@pytest.mark.parametrize("augmentation", [*AUGMENTATIONS, EVERYTHING], ids=lambda each: "-".join(each))
def test_each_augmentation_trains_alike(make, card, augmentation):
    assert_agree(make, **augmentation)


@pytest.mark.parametrize("optimizer", ["scaled_muon", "adamw", "sgd", "lion"])
@pytest.mark.parametrize("clip_grad", [0, 1])
def test_fp16_trains_alike_and_skips_the_same_overflows(make, card, monkeypatch, optimizer, clip_grad):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr("ablate.training.step.use_precision", lambda *_: torch.float16)
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *a, **k: scaler(*a, 2.0**21, growth_interval=3, **k))
    found, expected = (
        trained(make(graphs=graphs, optimizer=optimizer, clip_grad=clip_grad)) for graphs in (True, False)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert card.replays == 2 * STEPS - 1 and found[-1]["scale"] < 2**21
    assert found[0][1][0] != found[0][0][0], "some steps were taken"


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    model=st.fixed_dictionaries(
        {
            "block": st.sampled_from(["attention", "spatial_mlp", "conv", "pooling"]),
            "shift": st.sampled_from(["mask", "pad"]),
            "norm": st.sampled_from(["layer", "batch", "rms"]),
            "window_size": st.sampled_from([2, 3]),
            "drop_path": st.sampled_from([0, 0.3]),
        }
    ),
    recipe=st.fixed_dictionaries(
        {
            "class_weights": st.sampled_from(["none", "balanced"]),
            "mixup": st.sampled_from([0, 0.5]),
            "passes": st.sampled_from([1, 3]),
            "drop_last": st.booleans(),
            "schedule": st.sampled_from(["linear", "cosine"]),
        }
    ),
)
def test_any_backbone_and_recipe_trains_alike(make, card, model, recipe):
    assert_agree(make, TINY | model, **recipe)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet", "test_convnext", "test_vit"])
def test_timms_models_are_replayed_and_train_alike(make, card, name, capsys):
    model = {"timm": name, "args": {"drop_rate": 0.1, "drop_path_rate": 0.1}, "input_size": 32}
    assert_agree(make, model, optimizer="sgd", tolerance=1e-4)
    assert capsys.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_a_compiled_model_is_replayed(make, card, monkeypatch):
    graphs, original = [], nn.Module.compile
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or graph, bw_compiler=lambda graph, _: graph
    )
    monkeypatch.setattr(nn.Module, "compile", lambda net, **options: original(net, backend=backend, **options))
    # Dynamo leaves a function eager under a dispatch mode, unless that is one of torch's own.
    monkeypatch.setattr(stand_in.Graph, "ignore_compile_internals", classmethod(lambda cls: True))
    compiled = make(Plain, graphs=True, compile="always", optimizer="sgd")
    found = trained(compiled)
    torch.testing.assert_close(found, trained(make(Plain, graphs=False, optimizer="sgd")), atol=1e-5, rtol=1e-5)
    assert len(graphs) == 1 and compiled.replayer.is_replaying and card.captures == 1


def test_the_stand_in_shows_a_frozen_rate(make, card, monkeypatch):
    rates = itertools.cycle([1e-3, 1e-3, 1e-3, 5e-3])
    monkeypatch.setattr("ablate.training.step.set_rate", lambda of, _: optimisers.set_rate(of, next(rates)))
    replayed = make(graphs=True, epochs=1, drop_last=True)
    found = trained(replayed)
    rates = itertools.chain([1e-3] * 2, itertools.repeat(5e-3))
    assert replayed.replayer.is_replaying
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(found, trained(make(graphs=False, epochs=1, drop_last=True)))


def test_the_stand_in_shows_a_freed_tensor(make, card):
    trainer = make(graphs=True)
    trainer.train_epoch()
    trainer.net.stages[0].blocks[1].mixer.allowed = trainer.net.stages[0].blocks[1].mixer.allowed.clone()
    with pytest.raises(AssertionError, match="has been freed"):
        trainer.train_epoch()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(256, 12), nn.Linear(12, 10)

    def forward(self, images):
        return self.head(self.vary(self.hidden(images.flatten(1)).relu()))

    def vary(self, x):
        return x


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
    "item": (varying(lambda self, x: x / x.abs().max().item()), "reads a tensor's values (test_graph.py, line"),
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
    watcher = Watcher(net, images.device)
    watcher.watch(lambda: net(images) / net.temperature)
    assert not watcher.reason and not watcher.change()
    net.temperature *= 0.9
    assert "changes `temperature`" in watcher.change()
    for on_host in (lambda: net(images) * torch.rand(()), lambda: net(images) * torch.ones(10).to("meta")):
        (watcher := Watcher(net, images.device)).watch(on_host)
        assert "computes on the CPU" in watcher.reason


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


@pytest.mark.parametrize("optimizer", ["scaled_muon", "lion"])
@pytest.mark.parametrize("fault", ["differs", "gives NaN", "cannot be captured"])
def test_a_faulty_graph_is_dropped_with_one_line_and_costs_no_step(make, card, monkeypatch, capsys, fault, optimizer):
    def faulty(step, logits, targets):
        if card.default_generators[0].state.is_capturing:
            logits = logits * {"differs": 1.3, "gives NaN": torch.nan}.get(fault, 1)
            assert fault != "cannot be captured" or logits.sum().item()
        return loss(step, logits, targets)

    loss = Step._summed_loss
    monkeypatch.setattr(Step, "_summed_loss", faulty)
    assert_agree(make, TINY | {"drop_path": 0.3}, replays=False, optimizer=optimizer)
    (line,) = capsys.readouterr().err.splitlines()
    assert ("not permitted when stream is capturing" if "captured" in fault else "first replay differed") in line
    assert not card.recording


def test_a_replayed_step_runs_no_operation_from_the_host(make, card):
    trainer = make(graphs=True, **EVERYTHING)
    trainer.train_epoch()
    with trainer.execution.lane.entered(), stand_in.Operations() as operations:
        calls = [len(operations.calls) for _ in trainer.steps()]
    assert (np.diff(calls) > 0).tolist() == [False, False, False, True, False, True], "a new chunk, and the short batch"


@pytest.mark.cuda
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", [TINY | {"drop_path": 0.2}, {"timm": "test_efficientnet"}], ids=["ours", "timm"])
def test_a_real_graph_proves_itself_and_follows_the_eager_loss(make, model, optimizer):
    torch.cuda.init()
    replayed, eager = (make(model, graphs=g, device="cuda", optimizer=optimizer, **EVERYTHING) for g in (True, False))
    losses = [[trainer.train_epoch() for _ in range(2)] for trainer in (replayed, eager)]
    assert replayed.replayer.is_replaying and losses[0] == pytest.approx(losses[1], rel=0.05)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [kind for kind in NOT_TO_BE_CAPTURED if "torch" not in kind and "cache" not in kind])
def test_a_real_card_finds_the_models_that_depend_on_python(make, kind):
    if kind == "a list":
        pytest.skip("its tensor is on the CPU")
    torch.cuda.init()
    trained(trainer := make(NOT_TO_BE_CAPTURED[kind][0], graphs=True, device="cuda"))
    assert not trainer.replayer.is_replaying


@pytest.mark.cuda
def test_a_real_graph_holds_a_compiled_model(make):
    torch.cuda.init()
    compiled, eager = (make(graphs=on, compile="always" if on else "never", device="cuda") for on in (True, False))
    assert compiled.train_epoch() == pytest.approx(eager.train_epoch(), rel=0.05)
    assert compiled.compiler.has_compiled and compiled.replayer.is_replaying


@pytest.mark.cuda
def test_after_a_failed_capture_a_real_card_still_frees_its_cache_and_captures():
    torch.cuda.init()
    with (lane := lanes.CudaLane(0)).entered():
        with pytest.raises(RuntimeError):
            lane.capture(lambda: torch.rand((), device="cuda").item())
        torch.empty(2**30, dtype=torch.uint8, device="cuda")
        reserved = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= reserved - 2**30
        draws = lane.capture(lambda: torch.rand(9, device="cuda"))
        lane.replay()
        assert len(draws.unique()) == 9
