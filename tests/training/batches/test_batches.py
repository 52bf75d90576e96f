import math
import random
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.study.train import TrainSpec
from ablate.training.batches import batches as module
from ablate.training.batches import transfer
from ablate.training.batches.batches import Batches
from tests.data.made_up import folder, npz, opened, steps

EVERYTHING = {"crop": "resized", "flip": True, "randaugment": 9, "mixup": 0.8, "cutmix": 1.0, "erasing": 0.5}
RECIPES = [{}, {"crop": "pad", "flip": True}, {"mixup": 0.8}, {"cutmix": 1.0}, EVERYTHING]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each image is a class of its own, so a label tells which image it is."""
    data = opened(npz(tmp_path_factory.mktemp("data") / "a.npz", classes=23))
    for split in (data.train, data.val):
        split.images.flags.writeable = split.labels.flags.writeable = False  # as in Ray's object store
    return data


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return folder(tmp_path_factory.mktemp("files"), {"a": 8, "b": 7}, shape=(20, 30, 3))


def epoch(data, recipe, batch_size=5, seed=0, number=0, device="cpu", **options):
    return steps(Batches(data, device, **options).train(TrainSpec(batch_size=batch_size, **recipe), seed, number))


def order(batches):
    return torch.cat([labels for _, labels, _ in batches]).tolist()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("batch_size", "totals"), [(11, [11, 11, 1]), (64, [23])])
def test_each_image_comes_once_normalised_with_its_label(data, batch_size, totals):
    batches = epoch(data, {}, batch_size)
    assert [total for *_, total in batches] == totals
    assert sorted(order(batches)) == list(range(23))
    mean, std = (np.reshape(values, (3, 1, 1)) for values in (data.mean, data.std))
    for images, labels, _ in batches:
        expected = (data.train.images[labels.numpy()] / 255 - mean) / std
        torch.testing.assert_close(images, torch.tensor(expected, dtype=torch.float32))


def test_the_order_follows_the_seed_and_the_epoch_alone(data):
    assert order(epoch(data, {})) == order(epoch(data, EVERYTHING | {"mixup": 0, "cutmix": 0}, batch_size=7))
    orders = {tuple(order(epoch(data, {}, seed=seed, number=number))) for seed in range(3) for number in range(3)}
    assert len(orders) == 9


@pytest.mark.parametrize("key", EVERYTHING)
def test_each_key_of_the_recipe_changes_the_images(data, key):
    assert not torch.equal(epoch(data, {key: EVERYTHING[key]}, 23)[0][0], epoch(data, {}, 23)[0][0])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.sampled_from(RECIPES), st.integers(3, 24), st.integers(2, 5), st.integers(0, 99))
def test_ranks_share_the_batch_that_one_alone_would_get(data, recipe, batch_size, world_size, seed):
    alone = epoch(data, recipe, batch_size, seed)
    ranks = [epoch(data, recipe, batch_size, seed, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert len(alone) == math.ceil(23 / batch_size)
    for (images, targets, total), *parts in zip(alone, *ranks, strict=True):
        assert_same(torch.cat([part[0] for part in parts]), images)
        assert_same(torch.cat([part[1] for part in parts]), targets)
        assert {part[2] for part in parts} == {total} == {len(images)}


@pytest.mark.parametrize("world_size", [1, 3, 9])
def test_evaluation_sees_each_image_once_over_all_ranks(data, world_size):
    ranks = [Batches(data, "cpu", rank=rank, world_size=world_size) for rank in range(world_size)]
    assert torch.cat([labels for rank in ranks for _, labels in rank.evaluate(data.val, 2)]).tolist() == list(range(7))


def test_no_global_generator_is_read_or_changed(data, files):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state()

    for dataset in (data, opened(files, cache_bytes=1)):
        results = []
        for seed in (1, 2):
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
            before = states()
            results.append(epoch(dataset, EVERYTHING))
            assert states()[:3] == before[:3]
            assert torch.equal(states()[3], before[3])
        assert_same(*results)


@pytest.mark.parametrize("recipe", RECIPES)
def test_nothing_reads_a_value_back_from_the_device(data, recipe):
    """The meta device holds no values, so whatever would make a GPU wait for one raises there."""
    batches = epoch(data, recipe, 23, device="meta")
    assert [(images.device.type, images.shape) for images, *_ in batches] == [("meta", (23, 3, 8, 8))]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_chunk_takes_one_copy_for_its_pixels_and_two_for_all_else(data, recipe, monkeypatch):
    for each in (module, transfer):
        monkeypatch.setattr(each, "send", Mock(wraps=each.send))
    (chunk,) = Batches(data, "cpu").train(TrainSpec(batch_size=2, drop_last=True, **recipe), 0, 0)
    assert len(chunk.images) == 11
    assert module.send.call_count == 1 + ("erasing" in recipe)  # an epoch's noise
    assert transfer.send.call_count <= 2


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.sampled_from(RECIPES), st.integers(1, 25), st.integers(1, 12_000), st.booleans())
def test_chunks_of_any_length_hold_the_same_steps(data, recipe, batch_size, limit, drop_last):
    recipe = recipe | {"drop_last": drop_last}
    with patch.object(module, "CPU_CHUNK_BYTES", limit):
        chunks = list(Batches(data, "cpu").train(TrainSpec(batch_size=batch_size, **recipe), 0, 0))
    assert_same(steps(chunks), epoch(data, recipe, batch_size))
    assert len(steps(chunks)) == TrainSpec(batch_size=batch_size, **recipe).steps_per_epoch(23)
    for chunk in chunks:
        assert len(chunk.images) <= len(chunks[0].images)
        assert len(chunk.images) == 1 or chunk.images.nbytes + chunk.targets.nbytes <= limit
        assert len(chunk.images) == 1 or chunk.batch_size == batch_size


def test_the_order_is_that_of_stored_runs(data):
    assert order(epoch(data, {}, seed=3, number=2)) == np.random.default_rng([0, 3, 2]).permutation(23).tolist()


def test_trials_that_take_turns_on_one_batches_get_what_they_get_alone(data, monkeypatch):
    monkeypatch.setattr(module, "CPU_CHUNK_BYTES", 1)
    shared = Batches(data, "cpu")
    trials = [shared.train(TrainSpec(batch_size=5, **recipe), seed, 0) for seed, recipe in enumerate(RECIPES)]
    for seed, chunks in enumerate(zip(*zip(*trials, strict=True), strict=True)):
        assert_same(steps(chunks), epoch(data, RECIPES[seed], seed=seed))


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_gets_the_same_batches_without_synchronising(data, recipe):
    batches = Batches(data, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [steps(batches.train(TrainSpec(batch_size=5, **recipe), 0, number)) for number in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for (images, targets, _), expected in zip(found[0], epoch(data, recipe), strict=True):
        assert (images.cpu() - expected[0]).abs().mean() < 0.02  # a pixel may round the other way
        torch.testing.assert_close(targets.cpu(), expected[1])
