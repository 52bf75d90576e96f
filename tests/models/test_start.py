import pytest
import torch

from ablate import build_model


def build(**model):
    torch.manual_seed(0)
    return build_model(model, 32, 3, 10)


@pytest.mark.parametrize("width", [8, 64])
def test_linear_layers_keep_the_size_of_their_input(width):
    for name, weight in build(embed_dim=width).named_parameters():
        if name.endswith(("fc1.weight", "fc2.weight", "reduction.weight", "fc.weight")):
            assert weight.square().sum(1).mean().item() == pytest.approx(1, abs=1e-4), name


def test_each_head_first_looks_at_a_different_neighbour():
    table = build(heads=4).stages[0].blocks[0].mixer.bias_table
    assert {divmod(row, 7) for row in table.argmax(0).tolist()} == {(2, 3), (4, 3), (3, 2), (3, 4)}


def test_the_published_start_differs_from_the_legacy_one_in_the_spatial_mlp_alone():
    published, legacy = (build(block="spatial_mlp", init=init).state_dict() for init in ("published", "conv_default"))
    for name, tensor in published.items():
        if name.endswith("mixer.weight"):
            assert tensor.std().item() == pytest.approx(0.02, rel=0.15)
        elif name.endswith("mixer.bias"):
            assert not tensor.any()
        else:
            assert torch.equal(tensor, legacy[name]), name
