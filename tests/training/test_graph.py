"""Replayed training against eager training, with the stand-in for a card's graphs, and on a real card."""

import io
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from ablate.data.loading import open_dataset
from ablate.models.families import architecture_of
from ablate.study.data import DataSpec
from ablate.study.train import OPTIMIZERS, TrainSpec
from ablate.training import lanes
from ablate.training.batches.batches import Batches
from ablate.training.loss.objective import Objective
from ablate.training.optim import optimisers
from ablate.training.trainer import Execution, Trainer
from ablate.usercode.references import registered_reference
from tests.studies import TINY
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
    def make(model=TINY, *, graphs, passes=1, compile="never", state=None, device="cpu", taught_by=None, **recipe):
        if callable(model):
            architecture = SimpleNamespace(uses_outside_code=True, build=lambda _: model())
        else:
            architecture = architecture_of(model, 16, 1, 10)
        recipe, lane = TrainSpec(**{"epochs": 2, "batch_size": 16, "lr": 2e-3} | recipe), lanes.CudaLane(0)
        with lane.entered():
            trainer = Trainer(
                architecture,
                recipe,
                0,
                Batches(dataset, device),
                Execution(passes, compile, graphs, 0, lane),
                teacher=taught_by,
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
@pytest.mark.parametrize("batch_size", [16, 22], ids=["within an epoch", "in an epoch's last step"])
def test_a_compiled_model_is_replayed(make, card, monkeypatch, batch_size):
    graphs, original = [], nn.Module.compile
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or graph, bw_compiler=lambda graph, _: graph
    )
    monkeypatch.setattr(nn.Module, "compile", lambda net, **options: original(net, backend=backend, **options))
    # Dynamo leaves a function eager under a dispatch mode, unless that is one of torch's own.
    monkeypatch.setattr(stand_in.Graph, "ignore_compile_internals", classmethod(lambda cls: True))
    recipe = {"optimizer": "sgd", "batch_size": batch_size}
    found = trained(compiled := make(Plain, graphs=True, compile="always", **recipe))
    torch.testing.assert_close(found, trained(make(Plain, graphs=False, **recipe)), atol=1e-5, rtol=1e-5)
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


@pytest.mark.parametrize("optimizer", ["scaled_muon", "lion"])
@pytest.mark.parametrize("fault", ["differs", "gives NaN", "cannot be captured"])
def test_a_faulty_graph_is_dropped_with_one_line_and_costs_no_step(make, card, monkeypatch, capsys, fault, optimizer):
    def faulty(objective, logits, targets):
        if card.default_generators[0].state.is_capturing:
            logits = logits * {"differs": 1.3, "gives NaN": torch.nan}.get(fault, 1)
            assert fault != "cannot be captured" or logits.sum().item()
        return loss(objective, logits, targets)

    loss = Objective._cross_entropy
    monkeypatch.setattr(Objective, "_cross_entropy", faulty)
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
