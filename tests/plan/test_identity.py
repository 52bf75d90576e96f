import numpy as np
import pytest
import torch

import ablate
from ablate.models.families import architecture_of
from ablate.store.folder import RunFolder
from ablate.store.migrations import upgraded_manifest
from ablate.study.defaults import BEFORE_IT_EXISTED, present_defaults
from ablate.study.train import TrainSpec
from ablate.training.signature import difference, signature_of
from tests.execution.made_up import pretend_run
from tests.studies import FIRST_RECIPE, TINY, planner_for, study

# From the first release. If one of these changes, stored trials are orphaned.
KEYS = [
    ({}, {}, "28888af8ac47b46f", "28888af8ac47b46f"),
    (
        {"block": "spatial_mlp", "shift": "pad", "drop_path": 0.1},
        {"epochs": 9, "crop": "pad", "mixup": 0.2},
        "22c8f22f80c598dd",
        "2cddff5bc93c3c2f",
    ),
    ({"preset": "vit_tiny_16"}, {"optimizer": "sgd", "warmup_epochs": 1}, "b02fa3b409ad166d", "b02fa3b409ad166d"),
]


@pytest.mark.parametrize(("model", "train", "key", "function_key"), KEYS)
def test_keys_never_change(model, train, key, function_key):
    sections = {"model": FIRST_RECIPE["model"] | model, "train": FIRST_RECIPE["train"] | train}
    candidate = planner_for(sections).candidate({})
    assert (candidate.key, candidate.function_key) == (key, function_key)


def test_every_later_setting_says_what_was_done_before_it():
    first = upgraded_manifest({"study": {"data": {"crop_from": "copy"}}}, version=1)["defaults"]
    assert present_defaults().keys() - first.keys() == BEFORE_IT_EXISTED.keys(), "see ablate/study/defaults.py"


def test_a_run_keeps_the_defaults_that_it_began_with(images, tmp_path):
    content = study(images, space={"model.mlp_ratio": {"choice": [1, 2, 4]}})
    old = pretend_run(
        content, tmp_path, overrides=["search.trials=2", "train.batch_size=7", "model.drop_path=0.1"]
    ).records
    # As if those values had been the defaults of that day.
    folder, then = RunFolder(tmp_path), {"train.batch_size": 7, "model.drop_path": 0.1}
    folder.write_manifest(folder.manifest().model_copy(update={"defaults": present_defaults() | then}))
    new = pretend_run(content, tmp_path).records
    assert new[:2] == old and (new[2].train["batch_size"], new[2].model["drop_path"]) == (7, 0.1)
    assert pretend_run(content, tmp_path / "other").records[0].train["batch_size"] == TrainSpec().batch_size


def test_a_preset_outranks_a_default_that_the_run_keeps(images, tmp_path):
    content = {"data": study(images)["data"], "model": {"preset": "swin_tiny", "depths": [1]}}
    old, folder = pretend_run(content, tmp_path).records, RunFolder(tmp_path)
    folder.write_manifest(
        folder.manifest().model_copy(update={"defaults": present_defaults() | {"model.embed_dim": 6}})
    )
    assert pretend_run(content, tmp_path).records == old


def signature(function):
    class Mixer(torch.nn.Module):
        def forward(self, x, allowed):
            return function(x)

    ablate.register_mixer("probed")(lambda spec: Mixer())
    return signature_of(architecture_of(TINY | {"block": "probed"}, 16, 1, 10))


def test_a_signature_sees_through_another_way_to_the_same_result():
    plain = signature(lambda x: (x @ x.mT / 8**0.5).softmax(-1) @ x)
    assert difference(plain, signature(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))) is None
    assert difference(plain, signature(lambda x: (x @ x.mT / 3).softmax(-1) @ x)) == "outputs"


def test_a_model_that_insists_on_single_precision_has_a_signature():
    def cast(by):
        return signature(lambda x: (by * x).sin().float() @ torch.eye(8, dtype=x.dtype))

    assert (cast(1).double, difference(cast(1), cast(1)), difference(cast(1), cast(2))) == (False, None, "outputs")


def test_a_model_with_its_own_randomness_equals_itself():
    def noisy(x):
        return x * torch.tensor(np.random.default_rng().random(x.shape), dtype=x.dtype)

    assert difference(signature(noisy), signature(noisy)) is None


def test_taking_a_signature_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    signature(torch.sin)
    assert torch.equal(torch.get_rng_state(), before)
