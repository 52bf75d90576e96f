"""The settings that decide how many steps are taken, and how large they are."""

import numpy as np
import pytest
import timm
import timm.optim
import torch
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from torch import nn

from ablate.data.loading import open_dataset
from ablate.models.families import architecture_of
from ablate.study.data import DataSpec
from ablate.study.train import OPTIMIZERS, TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.optim.optimisers import learning_rates, make_optimizer, restore_optimizer, set_rate
from ablate.training.trainer import Trainer
from ablate.usercode.references import registered_reference
from tests.studies import TINY


@pytest.fixture(scope="module")
def batches(images):
    return Batches(open_dataset(DataSpec(source=str(images), image_size=16)), "cpu")


@pytest.mark.parametrize(
    ("batch_size", "drop_last", "sizes"),
    [(150, False, [150, 150, 100]), (150, True, [150, 150]), (200, True, [200, 200]), (999, True, [400])],
)
def test_drop_last_leaves_out_a_short_batch_unless_it_is_the_only_one(batches, batch_size, drop_last, sizes):
    recipe = TrainSpec(epochs=2, batch_size=batch_size, drop_last=drop_last, lr=1e-9, warmup=0)
    assert [len(images) for chunk in batches.train(recipe, 0, 0) for images in chunk.images] == sizes
    rates = []
    trainer = Trainer(architecture_of(TINY | {"init": "published"}, 16, 1, 10), recipe, 0, batches)
    trainer.step.optimizer.register_step_pre_hook(lambda of, *_: rates.append(float(of.param_groups[0]["lr"]) / 1e-9))
    losses = [trainer.train_epoch() for _ in range(2)]
    assert losses == pytest.approx([2.303] * 2, abs=0.02), "a mean over the images seen, of a model that guesses"
    assert rates == pytest.approx([1 - step / (2 * len(sizes)) for step in range(2 * len(sizes))])


@pytest.mark.parametrize(("settings", "norm"), [({}, 20), ({"lamb_clip": 1}, 1), ({"lamb_clip": 5}, 5)])
def test_lamb_clips_only_when_told_to(settings, norm):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.grad = torch.full((2, 2), 10.0)
    optimizer = make_optimizer(layer, TrainSpec(optimizer="lamb", clip_grad=0, **settings), 1)
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].norm().item() == pytest.approx((1 - 0.9) * norm)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_head_alone_goes_further_by_its_factor(optimizer):
    def moves(factor):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4), nn.LayerNorm(4))
        recipe = TrainSpec(optimizer=optimizer, lr=1e-3, weight_decay=0, head_lr_factor=factor)
        before, stepper = [p.detach().clone() for p in net.parameters()], make_optimizer(net, recipe, 10)
        set_rate(stepper, 1e-3)
        (net(torch.randn(5, 6)) * torch.randn(5, 4)).sum().backward()
        stepper.step()
        return torch.stack([(p.detach() - start).norm() for p, start in zip(net.parameters(), before, strict=True)])

    assert (moves(7) / moves(1)).tolist() == pytest.approx([1, 1, 7, 7, 1, 1], rel=0.01)


def test_a_default_attention_trial_resumes_bit_for_bit(batches, tmp_path):
    """Its optimiser has groups at several rates, which a checkpoint must keep apart."""
    architecture = architecture_of({"embed_dim": 8, "position": "both"}, 16, 1, 10)
    recipe = TrainSpec(epochs=2, batch_size=128, head_lr_factor=3)
    steady, resumed = (Trainer(architecture, recipe, 0, batches) for _ in range(2))
    steady.train_epoch()
    torch.save(steady.state(), tmp_path / "state")
    resumed.restore(torch.load(tmp_path / "state", weights_only=True))
    assert resumed.train_epoch() == steady.train_epoch()
    torch.testing.assert_close(resumed.net.state_dict(), steady.net.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(*(t.step.optimizer.state_dict()["state"] for t in (resumed, steady)), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "timms", "lowest"),
    [("linear", PolyLRScheduler, 0.1), ("cosine", CosineLRScheduler, 0.1), ("constant", CosineLRScheduler, 1)],
)
def test_the_learning_rate_warms_up_and_decays_as_in_timm(schedule, timms, lowest):
    optimizer, options = torch.optim.SGD([torch.zeros(1)], lr=1), {"power": 1} if schedule == "linear" else {}
    warmup = {"warmup_t": 4, "warmup_lr_init": 0.2, "warmup_prefix": True}
    scheduler = timms(optimizer, 12, lr_min=lowest, t_in_epochs=False, **warmup, **options)
    rates = [scheduler.step_update(step) or optimizer.param_groups[0]["lr"] for step in range(16)]
    recipe = TrainSpec(epochs=4, lr=1, min_lr=0.1, warmup_epochs=1, schedule=schedule)
    assert learning_rates(recipe, 4, np.arange(16)).tolist() == pytest.approx(rates)


def rates_of(net, **recipe):
    optimizer = make_optimizer(net, TrainSpec(**recipe), 1)
    set_rate(optimizer, 1)
    rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
    return {name: rates[parameter] for name, parameter in net.named_parameters()}


@pytest.mark.parametrize("optimizer", ["scaled_muon", "adamw"])
def test_layer_decay_halves_the_rate_from_block_to_block(optimizer):
    net = architecture_of(TINY | {"depths": [2, 1]}, 16, 1, 10).build()
    expected = {"embedding": 1 / 16, "stages.0.blocks.0": 1 / 8, "stages.0.blocks.1": 1 / 4, "stages.0.merging": 1 / 4}
    expected |= {"stages.1.blocks.0": 1 / 2, "head.norm": 1, "head.fc": 3}
    for name, rate in rates_of(net, optimizer=optimizer, layer_decay=0.5, head_lr_factor=3).items():
        assert [rate] == [value for layer, value in expected.items() if name.startswith(layer)], name


@pytest.mark.parametrize("kind", ["test_vit", "test_resnet", "a user's"])
def test_layer_decay_equals_timms(kind):
    if kind == "a user's":
        net = nn.Sequential(*(nn.Linear(3, 3) for _ in range(15)))
        net.pretrained_cfg = {"classifier": "14."}  # for timm alone
    else:
        net = timm.create_model(kind)
    groups = timm.optim.create_optimizer_v2(net, "adamw", lr=1, layer_decay=0.75).param_groups
    scales = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
    expected = {name: scales[parameter] for name, parameter in net.named_parameters()}
    assert (
        rates_of(net, optimizer="adamw", layer_decay=0.75) == pytest.approx(expected) and min(expected.values()) < 0.5
    )


def test_torchs_optimiser_gets_its_arguments_and_spares_biases():
    reference, layer = registered_reference(torch.optim.SGD), nn.Linear(2, 2)
    optimizer = make_optimizer(layer, TrainSpec(optimizer=reference, optimizer_args={"momentum": 0.5}), 1)
    found = {group["params"][0].ndim: (group["momentum"], group["weight_decay"]) for group in optimizer.param_groups}
    assert type(optimizer) is torch.optim.SGD and found == {1: (0.5, 0), 2: (0.5, 0.1)}


def test_a_users_optimiser_keeps_the_rates_that_it_gives_its_groups():
    def faster_biases(groups, lr):
        return torch.optim.SGD([groups[0] | {"lr": 10 * lr}, groups[1]], lr)

    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    rates = rates_of(net, optimizer=registered_reference(faster_biases), head_lr_factor=2)
    assert rates == pytest.approx({"0.weight": 1, "0.bias": 10, "1.weight": 2, "1.bias": 20})


def test_a_checkpoint_with_empty_groups_is_restored():
    """Earlier releases left a group empty where the head was all that it held."""
    optimizer = make_optimizer(nn.Linear(2, 2), TrainSpec(optimizer="adamw", head_lr_factor=2), 1)
    saved = optimizer.state_dict()
    groups = [group | {"lr": 7} for group in saved["param_groups"]]
    restore_optimizer(optimizer, saved | {"param_groups": [groups[0] | {"params": [], "lr": 1}, *groups]})
    assert [group["lr"] for group in optimizer.param_groups] == [7, 7]
