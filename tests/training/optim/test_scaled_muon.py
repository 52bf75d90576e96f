import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ablate.data.dataset import open_dataset
from ablate.study.data import DataSpec
from ablate.training.optim.orthogonalising import QUINTIC, ROUNDS, orthogonalise
from ablate.training.optim.scaled_muon import SHORT_RUN, ScaledMuon
from benchmarks.speed_operations import per_step


def small_net():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8)
    return nn.Sequential(*convolutions, nn.Flatten(2), nn.Conv1d(8, 4, 3), nn.Flatten(), nn.Linear(8, 1))


def loss(net):
    return net(torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))).square().mean()


@pytest.mark.parametrize("shape", [(3, 8, 20), (3, 20, 8), (3, 8, 72)])
def test_orthogonalising_levels_the_singular_values(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalise(torch.randn(shape)))
    assert values.min() > 0.68 and values.max() < 1.21
    assert not orthogonalise(torch.zeros(shape)).any()


@pytest.mark.parametrize("rank", [1, 4, 128])
@pytest.mark.parametrize("columns", [128, 1152])
def test_orthogonalising_applies_the_polynomial_to_each_singular_value(rank, columns):
    torch.manual_seed(0)
    matrix = torch.randn(128, rank) * torch.logspace(0, -3, rank) @ torch.randn(rank, columns)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(ROUNDS):
        values = QUINTIC[0] * values + QUINTIC[1] * values**3 + QUINTIC[2] * values**5
    expected = (left * values @ right).float()
    assert (orthogonalise(matrix[None])[0] - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("shape", [(4, 64), (64, 4), (32, 32)])
def test_every_row_moves_the_same_distance(shape):
    layer = nn.Linear(*shape)
    before = layer.weight.detach().clone()
    layer.weight.grad = torch.randn_like(before)
    ScaledMuon(layer, lr=0.01, weight_decay=0, steps=3 * SHORT_RUN).step()
    torch.testing.assert_close((layer.weight - before).norm(dim=1), torch.full([len(before)], 0.05))


def test_parameters_are_sorted_by_shape():
    net = small_net()
    net.no_weight_decay = lambda: {"0.*"}
    groups = ScaledMuon(net, lr=0.01, weight_decay=0.1, steps=1).param_groups
    assert {group["shape"]: group["weight_decay"] for group in groups} == {None: 0, (8, 9): 0.1, (4, 24): 0.1}


def test_channels_last_changes_nothing():
    plain, other = small_net(), small_net().to(memory_format=torch.channels_last)
    for first, second in zip(plain.parameters(), other.parameters(), strict=True):
        first.grad = torch.randn_like(first)
        second.grad = torch.empty_like(second).copy_(first.grad)
    for net in (plain, other):
        ScaledMuon(net, lr=0.01, weight_decay=0.1, steps=1).step()
    torch.testing.assert_close(plain.state_dict(), other.state_dict())


@pytest.mark.parametrize("unscale", [False, True])
def test_loss_scaling_changes_nothing_and_an_overflow_is_skipped(unscale):
    plain = small_net()
    scaled = copy.deepcopy(plain)
    scaler = torch.amp.GradScaler("cpu")
    first, second = (ScaledMuon(net, lr=0.01, weight_decay=0.1, steps=4) for net in (plain, scaled))
    for factor in (torch.inf, 1, torch.nan, 1):
        scaler.scale(loss(scaled) * factor).backward()
        if unscale:
            scaler.unscale_(second)
        scaler.step(second)
        scaler.update()
        second.zero_grad()
        if factor == 1:
            loss(plain).backward()
            first.step()
            first.zero_grad()
    torch.testing.assert_close(list(scaled.parameters()), list(plain.parameters()), atol=0, rtol=0)


def test_a_rate_in_a_tensor_gives_the_steps_that_a_number_does():
    plain, other = small_net(), small_net()
    first, second = (ScaledMuon(net, lr=1, weight_decay=0.1, steps=3) for net in (plain, other))
    for rate in (0.01, 0.03, 0.002):
        for mine, theirs in zip(plain.parameters(), other.parameters(), strict=True):
            mine.grad = theirs.grad = torch.randn_like(mine)
        for optimizer, lr in ((first, rate), (second, torch.tensor(rate))):
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
    torch.testing.assert_close(other.state_dict(), plain.state_dict())


def stepped(shapes, pads, device="cpu"):
    """Three steps of some matrices and stacks of them, of which the last never has a gradient other than zero."""
    torch.manual_seed(0)
    net = nn.ParameterList(torch.randn(shape) for shape in shapes).to(device)
    optimizer = ScaledMuon(net, lr=0.01, weight_decay=0.1, steps=3)
    optimizer.pads_small_matrices = pads
    for _ in range(3):
        for parameter in net:
            parameter.grad = torch.randn(parameter.shape).to(device) * (parameter is not net[-1])
        optimizer.step()
    return [parameter.detach().cpu() for parameter in net]


SIDES = st.sampled_from([2, 3, 16, 24, 64, 65, 256, 257])


@settings(max_examples=25)
@given(st.lists(st.tuples(SIDES, SIDES) | st.tuples(st.integers(1, 3), SIDES, SIDES), min_size=2, max_size=6))
def test_matrices_that_are_padded_to_one_shape_move_as_they_do_apart(shapes):
    torch.testing.assert_close(stepped(shapes, pads=True), stepped(shapes, pads=False), atol=1e-4, rtol=0)


@pytest.mark.cuda
def test_a_gpu_takes_the_steps_that_a_cpu_does():
    shapes = [(24, 96), (96, 24), (3, 16, 16), (128, 512), (10, 48)]
    torch.testing.assert_close(stepped(shapes, True, "cuda"), stepped(shapes, False), atol=3e-3, rtol=0)  # TF32


def test_the_default_step_takes_few_more_operations_than_one_with_fused_adamw(images):
    dataset = open_dataset(DataSpec(source=str(images), image_size=32))
    assert per_step(dataset, "scaled_muon")["operations"] <= per_step(dataset, "adamw")["operations"] + 50
