"""The user's loss and augmentation, and a teacher: against plain loops, in a graph, and across a checkpoint."""

# ruff: noqa: F811 - the fixtures are imported
import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import ablate
from ablate.models.export.config import Config, Preprocessing
from ablate.training.loss.teacher import Teacher
from ablate.usercode.references import registered_reference as named
from tests.studies import TINY
from tests.training import methods
from tests.training.test_graph import card, dataset, make, trained  # noqa: F401

PLAIN_SGD = {"optimizer": "sgd", "optimizer_args": {"momentum": 0, "nesterov": False}, "lr": 0.1, "weight_decay": 0}
PLAIN_SGD |= {"warmup": 0, "schedule": "constant", "clip_grad": 0, "epochs": 1, "graphs": False}


def by_hand(trainer, net, loss_of):
    """Plain SGD on the trainer's batches. Returns the weights after each step."""
    optimizer, history = torch.optim.SGD(net.train().parameters(), 0.1), []
    for chunk in trainer.batches.train(trainer.recipe, 0, 0):
        for images, labels in zip(chunk.images, chunk.targets, strict=True):
            loss_of(net, images, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            history.append({name: tensor.clone() for name, tensor in net.state_dict().items()})
    return history


def assert_trains_as(trainer, net, loss_of):
    torch.testing.assert_close(trained(trainer)[1], by_hand(trainer, net, loss_of)[-1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("passes", [1, 3])
def test_a_users_loss_is_the_batchs_mean(make, card, passes):
    trainer = make(loss=named(methods.focal), passes=passes, **PLAIN_SGD)
    assert_trains_as(trainer, make(**PLAIN_SGD).net, lambda net, x, y: methods.focal(net(x), y))


def test_a_loss_that_a_gpus_autocast_would_refuse_gets_float32(make, card):
    def binary(logits, targets):
        seen.add((logits.dtype, torch.is_autocast_enabled("cpu")))
        return F.binary_cross_entropy(logits.sigmoid(), F.one_hot(targets, 10).float())

    seen, trainer = set(), make(loss=named(binary), **PLAIN_SGD)
    trainer.step.dtype = torch.bfloat16
    next(trainer.steps())
    assert seen == {(torch.float32, False)}


def test_a_loss_may_ask_for_the_other_outputs(make, card):
    trainer = make({"factory": named(methods.TwoHeads)}, loss=named(methods.with_auxiliary), **PLAIN_SGD)
    (net := methods.TwoHeads(10)).load_state_dict(trainer.net.state_dict())
    before = net.aux.weight.detach().clone()
    assert_trains_as(trainer, net, lambda net, x, y: methods.with_auxiliary((out := net(x))["logits"], y, out))
    assert not torch.equal(net.aux.weight, before)


def test_an_augmentation_sees_pixels_from_0_to_1_and_may_change_the_targets(make, card, dataset):
    def inverted_blend(images, targets):
        return methods.blend(1 - images, targets)

    def loss_of(net, images, labels):
        pixels, targets = inverted_blend(images * dataset.std[0] + dataset.mean[0], labels)
        return F.cross_entropy(net((pixels - dataset.mean[0]) / dataset.std[0]), targets, label_smoothing=0.1)

    assert_trains_as(make(augment=named(inverted_blend), **PLAIN_SGD), make(**PLAIN_SGD).net, loss_of)


@pytest.fixture
def export(tmp_path):
    """Of another size and normalisation than the student's, and with layers that must be in eval mode."""
    model = TINY | {"norm": "batch", "drop_path": 0.5}
    steps = Preprocessing(image_size=(24, 24), channels=1, resize="", mean=[0.6], std=[0.2])
    config = Config(format_version=2, model=model, classes=list("abcdefghij"), preprocessing=steps)
    (tmp_path / "config.json").write_text(config.model_dump_json())
    torch.manual_seed(1)
    state = config.architecture().build().state_dict()
    state["head.fc.weight"].normal_()
    safetensors.torch.save_file(
        {name: each.contiguous() for name, each in state.items()}, tmp_path / "model.safetensors"
    )
    return str(tmp_path)


def test_distillation_is_hintons(make, card, dataset, export):
    def loss_of(net, images, labels):
        pixels = F.interpolate(images * dataset.std[0] + dataset.mean[0], 24, mode="bilinear")
        soft, logits = (teacher((pixels - 0.6) / 0.2) / 3).softmax(1).detach(), net(images)
        return 0.3 * F.cross_entropy(logits, labels, label_smoothing=0.1) + 0.7 * 9 * F.cross_entropy(logits / 3, soft)

    teacher = ablate.load_model(export)
    trainer = make(taught_by=Teacher.read(export), teacher_weight=0.7, teacher_temperature=3, **PLAIN_SGD)
    assert_trains_as(trainer, make(**PLAIN_SGD).net, loss_of)


TWO_HEADS = {"factory": methods.TwoHeads}
RECIPES = {  # with why it cannot be replayed
    "a loss": ({"loss": methods.focal}, None),
    "other outputs": ({"model": TWO_HEADS, "loss": methods.with_auxiliary}, None),
    "a loss's buffer": ({"loss": methods.WarmingLoss}, None),
    "a loss's counter": ({"loss": methods.CountingLoss}, "changes `steps`"),
    "torch's draws": ({"augment": methods.noise}, None),
    "Python's draws": ({"augment": methods.random_gain}, "draws from Python's `random`"),
    "an optimiser": ({"optimizer": methods.SignMomentum, "ema": 0.9}, None),
    "new tensors": ({"optimizer": methods.Rebinding}, "changes `"),
    "kept gradients": ({"optimizer": methods.Optimistic}, None),
    "torch's optimiser": ({"optimizer": torch.optim.Adagrad, "head_lr_factor": 2}, None),
    "timm's optimiser": ({"optimizer": "adabelief", "optimizer_args": {"betas": [0.8, 0.9]}}, None),
    "EMA and layer decay": ({"model": TINY | {"norm": "batch"}, "ema": 0.9, "layer_decay": 0.5}, None),
    "frozen": ({"model": TWO_HEADS, "freeze": "backbone", "ema": 0.9}, None),
    "a teacher": ({"mixup": 0.5}, None),
}


def with_references(settings):
    if isinstance(settings, dict):
        return {key: with_references(value) for key, value in settings.items()}
    return named(settings) if callable(settings) else settings


@pytest.mark.parametrize("kind", RECIPES)
def test_it_is_replayed_where_that_is_safe_and_resumes_exactly(make, card, export, capsys, kind):
    recipe, reason = with_references(RECIPES[kind][0]), RECIPES[kind][1]
    recipe["taught_by"] = Teacher.read(export) if kind == "a teacher" else None
    paused, saved = make(graphs=True, **recipe), io.BytesIO()
    history, *_ = trained(paused, until=1)
    assert paused.can_restore(paused.state())
    torch.save(paused.state(), saved)
    rest, *state = trained(resumed := make(graphs=True, state=saved.getvalue(), **recipe))
    torch.testing.assert_close((history + rest, *state), trained(eager := make(graphs=False, **recipe)), atol=0, rtol=0)
    torch.testing.assert_close(resumed.weights(), eager.weights(), atol=0, rtol=0)
    assert paused.replayer.is_replaying == resumed.replayer.is_replaying == (not reason)
    assert (reason or "") in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize("kind", RECIPES)
def test_a_real_card_replays_it_where_that_is_safe_and_follows_the_eager_loss(make, export, kind):
    torch.cuda.init()
    recipe, reason = with_references(RECIPES[kind][0]), RECIPES[kind][1]
    recipe["taught_by"] = Teacher.read(export) if kind == "a teacher" else None
    replayed, eager = (make(graphs=graphs, device="cuda", **recipe) for graphs in (True, False))
    found, expected = ([loss for loss, _ in trained(trainer)[0]] for trainer in (replayed, eager))
    assert replayed.replayer.is_replaying == (not reason) and found == pytest.approx(expected, rel=0.05)


def test_a_closure_that_counts_is_not_resumed(make, card):
    def loss(logits, targets):
        nonlocal steps
        steps += 1
        return F.cross_entropy(logits, targets) / steps

    steps, trainer = 0, make(graphs=False, loss=named(loss))
    trainer.train_epoch()
    assert not trainer.can_restore(trainer.state())
