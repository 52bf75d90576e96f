# ruff: noqa: F811 - the fixtures are imported
import copy

import pytest
import torch

from tests.studies import TINY
from tests.training.test_graph import card, dataset, make, trained  # noqa: F401

BATCH_NORM = TINY | {"norm": "batch"}


@pytest.mark.parametrize(
    ("model", "freeze", "optimizer", "moving"),
    [
        (BATCH_NORM, "backbone", "lamb", ("head.fc.",)),
        (BATCH_NORM, ["embedding", "stages.*.blocks.0"], "scaled_muon", ("stages.0.blocks.1.", "head.")),
        ({"timm": "test_resnet"}, "backbone", "adamw", ("fc.",)),
    ],
)
def test_frozen_weights_and_statistics_stay_to_the_bit_and_all_others_move(
    make, card, model, freeze, optimizer, moving
):
    trainer = make(model, graphs=False, freeze=freeze, optimizer=optimizer, ema=0.7, head_lr_factor=2)
    before = copy.deepcopy(trainer.net.state_dict())
    trained(trainer)
    moved = [name for name, tensor in trainer.weights().items() if not torch.equal(tensor, before[name])]
    assert moved == [name for name in before if name.startswith(moving)]
