"""The counter: what it adds up, what it says that it has missed, and what it leaves behind."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ablate
from ablate.models.counting import count
from ablate.models.families import architecture_of
from ablate.usercode.references import registered_reference


@pytest.fixture
def no_collector():
    ablate.measure({}, 8)  # torch's first count imports much, and an import's frames may hold what is being counted
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("classes", [2, 3], ids=["runs", "is refused"])
def test_counting_and_checking_free_the_networks_and_their_activations(classes, no_collector):
    made = []

    def note(layer, inputs, output):
        made.append(weakref.ref(output))

    def factory():
        net = nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
        net[2].register_forward_hook(note)  # a ReLU saves its own output
        made.extend(map(weakref.ref, [net, *net.parameters()]))
        return net

    architecture = architecture_of({"factory": registered_reference(factory)}, 4, 1, classes)
    for step in (architecture.count, architecture.dry_run):
        with contextlib.suppress(ablate.InputError):
            step()
    assert len(made) > 14 and [each for each in made if each() is not None] == []


class InInferenceMode(nn.Sequential):
    def forward(self, x):
        with torch.inference_mode():
            return super().forward(x)


@pytest.mark.parametrize("kind", [nn.Sequential, InInferenceMode])
def test_the_sum_is_that_of_torchs_own_counter(kind):
    convolutions = nn.Conv2d(3, 6, 3, groups=3), nn.BatchNorm2d(6), nn.ConvTranspose2d(6, 2, 2), nn.Upsample(5)
    net, images = kind(*convolutions, nn.Linear(5, 4)), torch.randn(1, 3, 8, 8)
    with FlopCounterMode(display=False) as theirs:
        net(images)
    counts, _ = count(net, images)
    assert (2 * counts.flops, counts.uncounted) == (theirs.get_total_flops(), ())


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(64, 2), function

    def forward(self, x):
        return self.fc(self.function(x[:, 0]).flatten(1))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.fft.fft2(x).real, "fft"),
        (lambda x: torch.cdist(x, x, p=1), "cdist"),
        (lambda x: F.bilinear(x, x, torch.ones(8, 8, 8)), "trilinear"),
        (lambda x: (x[:, :, None] * x[:, None]).sum(-1), "broadcast"),
        (lambda x: torch.linalg.inv(x), "linalg"),
    ],
)
def test_work_that_is_not_counted_is_named(function, name):
    with pytest.warns(UserWarning, match=name):
        cost = ablate.measure({"factory": lambda: Apply(function)}, 8, 1, 2)
    assert cost.flops == 128 and name in cost.uncounted[0]


def test_a_branch_on_values_counts_its_costlier_side():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x @ x @ x, (x,))

    assert count(Apply(branch), torch.ones(1, 1, 8, 8))[0].flops == 128 + 2 * 8**3


def test_a_module_can_declare_its_work():
    class Declared(Apply):
        def extra_flops(self):
            return 1000

    cost = ablate.measure({"factory": lambda: Declared(lambda x: torch.fft.fft2(x).real)}, 8, 1, 2)
    assert (cost.flops, cost.uncounted) == (1128, ())


@pytest.mark.parametrize("around", [False, True])
def test_a_declaration_leaves_other_modules_work_named(around):
    class Declared(nn.Sequential):
        def extra_flops(self):
            return 1000

        def forward(self, x):
            return super().forward(torch.fft.fft2(x).real)

    def make():
        other = Apply(lambda x: torch.cdist(x, x, p=1))
        return Declared(other) if around else nn.Sequential(Declared(), other)

    with pytest.warns(UserWarning, match="cdist"):
        cost = ablate.measure({"factory": make}, 8, 1, 2)
    assert (cost.flops, cost.uncounted) == (1128, ("aten._cdist_forward",))


def test_a_module_with_no_such_work_declares_that_of_its_layers():
    class Whole(nn.Sequential):
        def extra_flops(self):
            return 1000

    cost = ablate.measure({"factory": lambda: Whole(Apply(lambda x: torch.fft.fft2(x).real))}, 8, 1, 2)
    assert (cost.flops, cost.uncounted) == (1128, ())
