import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ablate
from ablate.plan.loading import load_study
from ablate.testing import check_block
from tests.studies import ROOT

ONE = {"patch_size": 1, "embed_dim": 8, "depths": [1], "heads": 2, "window_size": 4, "mlp_ratio": 1}
EXAMPLE = ROOT / "search_spaces" / "gated_mixer.py"


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def mixer_flops(name):
    return ablate.measure(ONE | {"block": name}, 8).flops - ablate.measure(ONE | {"block": "identity"}, 8).flops


@pytest.mark.parametrize("name", ["attention", "spatial_mlp", "pooling", "identity"])
def test_the_built_in_blocks_pass_the_check(name):
    assert check_block(name) is None


def test_the_example_passes_the_check_and_is_counted():
    load_study({"plugins": [str(EXAMPLE)]})
    check_block("gated", options={"gate": "tanh"})
    assert mixer_flops("gated") == 4 * 16 * 16 * 8


def test_fused_attention_is_never_counted_as_zero():
    class Stock(nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.attention = nn.MultiheadAttention(spec.width, spec.heads, batch_first=True).requires_grad_(False)

        def forward(self, x, allowed):
            rows = x.flatten(0, 1)
            return self.attention(rows, rows, rows, need_weights=False)[0].view_as(x)

    ablate.register_mixer("bare")(lambda spec: Apply(lambda x, _: F.scaled_dot_product_attention(x, x, x)))
    ablate.register_mixer("stock")(Stock)
    assert mixer_flops("bare") == 4 * 2 * 16 * 16 * 8
    assert mixer_flops("stock") == mixer_flops("attention")


def test_declared_flops_are_added_for_each_window():
    fourier = Apply(lambda x, _: torch.fft.fft(x, dim=2).real)
    ablate.register_mixer("fourier", extra_flops=lambda spec: 100 * spec.width)(lambda spec: fourier)
    assert mixer_flops("fourier") == 4 * 100 * 8


def test_a_mixers_declaration_does_not_cover_the_mlp():
    ablate.register_mixer("fourier", extra_flops=lambda spec: 1)(lambda spec: Apply(lambda x, _: torch.fft.fft(x).real))
    ablate.register_mlp("distances")(lambda spec: Apply(lambda x: x + torch.cdist(x, x, p=1).mean()))
    with pytest.warns(UserWarning, match="cdist"):
        assert ablate.measure({"block": "fourier", "mlp": "distances"}, 16).uncounted == ("aten._cdist_forward",)


def test_an_options_default_may_be_a_nested_list():
    ablate.register_mixer("nested", options={"kernels": [[3, 3], [5, 5]]})(lambda spec: Apply(lambda x, _: x))
    assert mixer_flops("nested") == 0


def test_a_shift_of_ones_own_works_with_every_mixer():
    @ablate.register_shift("mirror")
    def mirror(tokens, spec):
        return tokens.roll(1, 1).flip(0)

    for name in ("attention", "spatial_mlp", "pooling"):
        check_block(name, shifts=["mirror"])
    ablate.register_shift("lossy")(lambda tokens, spec: tokens.clamp(max=3))
    with pytest.raises(ablate.InputError, match="each token once"):
        ablate.build_model({"shift": "lossy"}, 32)


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x, _: x.mean(2, keepdim=True).expand_as(x), "leaks across windows"),
        (lambda x, _: x + x.mean(0), "between the images"),
        (lambda x, _: x[..., :1], "turned the shape"),
        (lambda x, _: x.detach(), "no gradient reaches norm1"),
        (lambda x, _: F.dropout(x, 0.1), "differ in eval mode"),
        (lambda x, _: x * torch.nan, "not finite"),
    ],
)
def test_the_check_names_the_fault(function, fault):
    ablate.register_mixer("faulty")(lambda spec: Apply(function))
    with pytest.raises(AssertionError, match=fault):
        check_block("faulty")


def test_a_whole_block_is_held_to_its_windows_unless_it_has_none():
    def factory(spec):
        return nn.Sequential(nn.Linear(spec.width, spec.width), Apply(lambda x: x + x.mean((1, 2), keepdim=True)))

    ablate.register_block("windowed")(factory)
    ablate.register_block("whole", ignores=["window_size", "shift"])(factory)
    check_block("whole")
    with pytest.raises(AssertionError, match="leaks across windows"):
        check_block("windowed")


def test_a_duplicate_name_is_an_error(tmp_path):
    with pytest.raises(ablate.InputError, match="already registered"):
        ablate.register_block("Spatial-MLP")(lambda spec: nn.Identity())
    (tmp_path / "again.py").write_text(EXAMPLE.read_text() + "\n")
    with pytest.raises(ablate.InputError, match=r"a block named 'gated' is already .*\(again\.py, line \d+"):
        load_study({"plugins": [str(EXAMPLE), str(tmp_path / "again.py")]})


def test_an_edited_plugin_is_loaded_and_counted_anew(tmp_path):
    plugin = tmp_path / "mine.py"
    for code, products in ((EXAMPLE.read_text(), 1), (EXAMPLE.read_text().replace("@ x)", "@ (self.weight @ x))"), 2)):
        plugin.write_text(code)
        for _ in range(2):
            load_study({"plugins": [str(plugin)]})
        assert mixer_flops("gated") == products * 4 * 16 * 16 * 8
