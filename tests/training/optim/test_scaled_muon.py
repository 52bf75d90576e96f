import copy
import io
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ablate
from ablate.training.optim import matrix_batches
from ablate.training.optim.matrix_batches import MatrixBatch, batched
from ablate.training.optim.orthogonalising import QUINTIC, ROUNDS, NewtonSchulz
from ablate.training.optim.scaled_muon import MOMENTUM, REACH, SHORT_RUN, ScaledMuon
from benchmarks.speed import optimiser as speed_optimiser


def small_net():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8)
    return nn.Sequential(*convolutions, nn.Flatten(2), nn.Conv1d(8, 4, 3), nn.Flatten(), nn.Linear(8, 1))


def loss(net):
    return net(torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))).square().mean()


def by_svd(matrices):
    """The oracle: the polynomial on each singular value in float64, and then rows of length 1."""
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = F.normalize(values, dim=-1)
    for _ in range(ROUNDS):
        values = QUINTIC[0] * values + QUINTIC[1] * values**3 + QUINTIC[2] * values**5
    return F.normalize(left * values.unsqueeze(-2) @ right, dim=-1).float()


def directions(matrix, pads=False, half=None):
    flat = matrix.flatten().clone()
    MatrixBatch({matrix.shape: 1}, pads, torch.float32, half, matrix.device)(flat, 1)
    return flat.view(matrix.shape)


def error(found, expected):
    return (found - expected).norm() / expected.norm()


def with_spectrum(shape, rank, decades):
    torch.manual_seed(0)
    return torch.randn(shape[0], rank) * torch.logspace(0, -decades, rank) @ torch.randn(rank, shape[1])


@pytest.mark.parametrize("shape", [(8, 12), (8, 20), (8, 72)])
def test_orthogonalising_levels_the_singular_values(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(directions(torch.randn(shape)))
    assert values.max() / values.min() < 1.21 / 0.68
    assert not directions(torch.zeros(shape)).any()


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("rank", [1, 4, 128])
@pytest.mark.parametrize("shape", [(128, 128), (128, 1152), (260, 130), (260, 2050), (2050, 130)])
def test_orthogonalising_applies_the_polynomial_to_each_singular_value(shape, rank, pads):
    matrix = with_spectrum(shape, rank, 3)
    assert error(directions(matrix, pads), by_svd(matrix)) < 0.01


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize(("rank", "decades"), [(4, 0), (72, 0), (72, 2), (72, 5)])
@pytest.mark.parametrize("shape", [(72, 72), (150, 72), (72, 300)])
def test_half_precision_errs_about_as_much_as_in_torchs_muon(shape, rank, decades, pads):
    matrix = with_spectrum(shape, rank, decades)
    peer = nn.Parameter(torch.zeros(shape))
    peer.grad, expected = matrix.clone(), by_svd(matrix)
    torch.optim.Muon([peer]).step()
    theirs = error(F.normalize(-peer.detach()), expected)
    assert error(directions(matrix, pads, torch.bfloat16), expected) < 1.5 * theirs + 0.03
    assert error(directions(matrix, True, torch.float16), expected) < theirs / 2


@settings(max_examples=20)
@given(st.sampled_from([72, 150, 300]), st.integers(1, 8), st.integers(1, 8), st.booleans())
def test_bf16_never_diverges(columns, rank, large_rows, on_gpu):
    """A few large rows concentrate the Gram matrix's rounding error."""
    torch.manual_seed(0)
    x = torch.randn(30, 72, rank) * (2 * torch.randn(30, 1, rank)).exp() @ torch.randn(30, rank, columns)
    x[:, large_rows:] *= 1e-3
    orthogonalise = NewtonSchulz(
        72, matrix_batches._runs(72, columns, torch.bfloat16, on_gpu), torch.bfloat16, x.device
    )
    assert torch.linalg.matrix_norm(orthogonalise(F.normalize(x, dim=(1, 2)).bfloat16()).float(), 2).max() < 2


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


def matrices(shapes, pads, device="cpu", full_precision=True):
    torch.manual_seed(0)
    net = nn.ParameterList(torch.randn(shape) for shape in shapes).to(device)
    optimizer = ScaledMuon(net, lr=0.01, weight_decay=0.1, steps=3 * SHORT_RUN, full_precision=full_precision)
    optimizer.pads_small_matrices = pads
    return net, optimizer


def take_steps(net, optimizer, seeds):
    """Returns each step's gradients. The last parameter's are zero."""
    gradients = []
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        gradients.append([torch.randn(p.shape, generator=generator) * (p is not net[-1]) for p in net])
        for parameter, gradient in zip(net, gradients[-1], strict=True):
            parameter.grad = gradient.to(parameter)
        optimizer.step()
    return gradients


def assert_moves_as_a_naive_loop_does(net, optimizer, tolerance):
    expected, rate = [parameter.detach().float().cpu().clone() for parameter in net], 0.01 * REACH / 2
    momenta = [torch.zeros_like(weight) for weight in expected]
    for gradients in take_steps(net, optimizer, range(3)):
        for weight, momentum, gradient in zip(expected, momenta, gradients, strict=True):
            momentum.copy_(MOMENTUM * momentum + (1 - MOMENTUM) * gradient)
            weight -= rate * (by_svd(MOMENTUM * momentum + (1 - MOMENTUM) * gradient) + 0.1 * weight)
    for parameter, weight, momentum in zip(net, expected, momenta, strict=True):
        assert (parameter.float().cpu() - weight).norm(dim=-1).max() < tolerance * 3 * rate
        torch.testing.assert_close(optimizer.state[parameter]["momentum"].float().cpu(), momentum)


SIDES = st.sampled_from([2, 3, 16, 24, 64, 65, 130])
SHAPES = [(24, 96), (96, 24), (3, 16, 16), (128, 512), (256, 128), (100, 100), (10, 48)]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(SIDES, SIDES) | st.tuples(st.integers(1, 3), SIDES, SIDES), min_size=2, max_size=6),
    st.sampled_from([None, 1e7, 1e9]),
    st.sampled_from([0, 2**21]),
)
def test_matrices_move_as_in_a_naive_loop_however_they_are_batched(shapes, padding_limit, index_limit):
    with patch.multiple(matrix_batches, PADDING_LIMIT=padding_limit, INDEX_LIMIT=index_limit):
        assert_moves_as_a_naive_loop_does(*matrices(shapes, pads=bool(padding_limit)), tolerance=2e-3)


@pytest.mark.parametrize(("pads", "index_limit"), [(False, 0), (True, 0), (True, 2**21)])
def test_matrices_move_much_the_same_in_half_precision(monkeypatch, pads, index_limit):
    monkeypatch.setattr(matrix_batches, "INDEX_LIMIT", index_limit)
    net, optimizer = matrices(SHAPES, pads)
    optimizer.half_dtype = torch.bfloat16
    assert_moves_as_a_naive_loop_does(net, optimizer, tolerance=0.08)


def test_full_precision_holds_on_a_cpu_that_has_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert_moves_as_a_naive_loop_does(*matrices(SHAPES, False), tolerance=2e-3)
    with pytest.raises(AssertionError):
        assert_moves_as_a_naive_loop_does(*matrices(SHAPES, False, full_precision=False), tolerance=2e-3)


def test_parameters_may_differ_in_type():
    net, optimizer = matrices([(8, 20), (8, 20), (20, 8)], pads=True)
    net[0].data = net[0].data.double()
    assert_moves_as_a_naive_loop_does(net, optimizer, tolerance=2e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("index_limit", [0, 2**21])
@pytest.mark.parametrize(("products", "tolerance"), [("highest", 2e-3), ("high", 0.1)])
def test_a_gpu_moves_matrices_as_a_naive_loop_does(monkeypatch, request, products, tolerance, index_limit):
    monkeypatch.setattr(matrix_batches, "INDEX_LIMIT", index_limit)
    before = torch.get_float32_matmul_precision()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision(before))
    torch.set_float32_matmul_precision(products)
    assert_moves_as_a_naive_loop_does(*matrices(SHAPES, True, "cuda", full_precision=False), tolerance)


def test_a_resumed_optimiser_takes_the_very_same_steps():
    net, optimizer = matrices([*SHAPES, (5,), (4, 4)], pads=False, full_precision=False)
    take_steps(net, optimizer, range(2))
    torch.save([net.state_dict(), optimizer.state_dict()["state"]], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    assert {frozenset(each) for each in state.values()} == {
        frozenset({"momentum"}),
        frozenset({"momentum", "squares", "step"}),
    }
    other, resumed = matrices([*SHAPES, (5,), (4, 4)], pads=False, full_precision=False)
    other.load_state_dict(weights)
    resumed.load_state_dict(resumed.state_dict() | {"state": state})
    take_steps(net, optimizer, range(2, 4))
    take_steps(other, resumed, range(2, 4))
    torch.testing.assert_close(other.state_dict(), net.state_dict(), atol=0, rtol=0)


def test_padding_joins_only_shapes_that_it_costs_little_to_join():
    assert batched({(24, 72): 2, (192, 48): 2, (10, 48): 1}) == [[(192, 48), (24, 72), (10, 48)]]
    counts = {(768, 768): 12, (21841, 768): 1, (768, 3072): 12, (3072, 768): 12}
    assert batched(counts) == [[(21841, 768)], [(768, 3072), (3072, 768)], [(768, 768)]]


class Recorded(TorchDispatchMode):
    """The operations that are no mere view, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func.overloadpacket.__name__, args))
        if func.overloadpacket is not torch.ops.aten._fused_adam_:  # which the meta device lacks
            return func(*args, **kwargs or {})


def second_step(model, scaled=False):
    """As on a GPU. The meta device has no values, so reading one back raises."""
    net = ablate.build_model(model, 32, 3, 10).to("meta")
    for parameter in net.parameters():
        parameter.grad = torch.empty_like(parameter)
    optimizer = ScaledMuon(net, lr=0.01, weight_decay=0.1, steps=3)
    optimizer.half_dtype, rate = torch.bfloat16, torch.empty((), device="meta")
    if scaled:
        optimizer.grad_scale, optimizer.found_inf = torch.empty(2, device="meta")
    for group in optimizer.param_groups:
        group["lr"] = rate
    with Recorded():
        optimizer.step()
    before = [tensor for state in optimizer.state.values() for tensor in state.values()]
    with Recorded() as recorded:
        optimizer.step()
    after = [tensor for state in optimizer.state.values() for tensor in state.values()]
    assert list(map(id, after)) == list(map(id, before))
    return recorded.calls


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("model", [{}, speed_optimiser.CIFAR_SWIN])
def test_a_step_needs_no_value_from_the_device_and_no_tensor_from_the_host(model, scaled):
    arguments = torch.utils._pytree.tree_leaves(second_step(model, scaled))
    assert {each.device.type for each in arguments if isinstance(each, torch.Tensor)} == {"meta"}


@pytest.mark.parametrize(("model", "most"), [({}, 50), (speed_optimiser.CIFAR_SWIN, 230)])
def test_a_gpu_launches_few_operations(model, most):
    assert len(second_step(model)) <= most


def test_the_benchmark_times_every_optimiser(monkeypatch, capsys):
    net = nn.Sequential(nn.Conv2d(3, 10, 32), nn.Flatten())
    monkeypatch.setattr(speed_optimiser, "MODELS", {"Small": (lambda: net, 2)})
    monkeypatch.setattr(speed_optimiser, "SECONDS", 0.01)
    speed_optimiser.main()
    titles, _, figures = (line.split("|") for line in capsys.readouterr().out.splitlines()[-3:])
    assert len(titles) == len(figures) and all(float(figure) >= 0 for figure in figures[2:-1])
