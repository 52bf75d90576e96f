import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablate.data.dataset import Dataset, Split
from ablate.data.images.preparation import Preparation
from ablate.errors import InvalidSettings, StorageError
from ablate.execution.resources import Machine, ResourcePolicy, slots
from ablate.execution.storage import CheckpointStorage, DamagedFile
from ablate.execution.workers.placement import place
from ablate.study.sections import ResourcesSpec
from tests.studies import planner_for

SERVER = Machine(32, 2, 80 * 10**9, multiprocessors=132)
CIFAR_SWIN = {"embed_dim": 96, "depths": [2, 6, 4], "patch_size": 2, "window_size": 4, "mlp_ratio": 2}


def reserved(machine, streamed=False, content=None, pixel_bytes=0, **resources):
    candidate, labels = planner_for(content or {}, channels=3).candidate({}), np.zeros(1, int)
    train, val = (Split(labels, labels, labels, streamed) for _ in range(2))
    shape = Preparation(image_size=(1, 10**12 if streamed else pixel_bytes // 2), channels=1, fit="stretch")
    dataset = Dataset([], shape, [0], [1], "", train, val)
    given = ResourcePolicy(ResourcesSpec(**resources), [machine], [dataset], [candidate]).resources_for(candidate)
    return given, slots(given, [machine])


def test_the_same_file_uses_gpus_where_there_are_any():
    assert [(a.gpus, at_once) for a, at_once in (reserved(Machine(4)), reserved(SERVER))] == [(0, 4), (1, 32)]


def test_the_crowd_shrinks_as_a_trial_fills_the_card_or_its_memory():
    cifar = {"model": CIFAR_SWIN, "train": {"batch_size": 128}}
    swin = {"data": {"image_size": 224}, "model": {"preset": "swin_tiny"}, "train": {"batch_size": 128}}
    assert [reserved(SERVER, content=content)[0].crowd for content in ({}, cifar, swin)] == [16, 4, 1]
    assert reserved(Machine(8, 1, 80 * 10**9, multiprocessors=40), content=cifar)[0].crowd == 2
    assert [reserved(SERVER, gpu_memory=size)[0].crowd for size in ("1G", "4G", "16G")] == [1, 5, 16]
    assert reserved(SERVER, gpu_memory="4G", pixel_bytes=10**9)[0].crowd == 3
    assert reserved(SERVER, streamed=True)[0].crowd == 1


@pytest.mark.parametrize(
    ("resources", "at_once"),
    [
        ({"gpus_per_trial": 1}, 2),
        ({"gpus_per_trial": 0.25}, 8),
        ({"gpus_per_trial": 0.3}, 6),
        ({"gpus_per_trial": 0.001}, 64),
        ({"trials_per_worker": 3}, 6),
        ({"trials_per_worker": 3, "gpus_per_trial": 0, "cpus_per_trial": 8}, 12),
    ],
)
def test_a_number_holds_on_cards_and_on_cpus(resources, at_once):
    assert reserved(SERVER, **resources)[1] == at_once


def test_a_trial_on_several_cpus_is_not_held_to_the_memory_of_a_card_that_it_leaves_alone():
    swin = {"data": {"image_size": 224}, "model": {"preset": "swin_tiny"}, "train": {"batch_size": 128}}
    for card, memory in ((4 * 10**9, 500 * 10**9), (80 * 10**9, 8 * 10**9)):
        with_card, without = Machine(8, 1, card, memory=memory), Machine(8, memory=memory)
        given, expected = (reserved(each, content=swin, workers_per_trial=2) for each in (with_card, without))
        assert given == expected


def test_a_data_parallel_trial_shares_no_worker():
    with pytest.raises(ValueError, match="not for data-parallel"):
        ResourcesSpec(trials_per_worker=2, gpus_per_trial=2)


LOADS = st.integers(1, 16).map(lambda crowd: 1 / crowd)


@given(st.lists(LOADS, max_size=40), st.lists(st.just(0.0) | LOADS, min_size=1, max_size=8))
def test_no_worker_is_overfilled_and_none_is_idle_while_a_task_waits_or_shares(waiting, held):
    after, chosen = list(held), place(waiting, held)
    for load, worker in zip(waiting, chosen, strict=False):
        assert after[worker] == 0 or 0 not in after
        after[worker] += load
    assert max(after) < 1.0001
    assert len(chosen) == len(waiting) or min(after) + waiting[len(chosen)] > 1


def test_streaming_reserves_cpus_for_its_loaders():
    share, at_once = reserved(SERVER, streamed=True, gpus_per_trial=2)
    assert (share.processes, share.cpus, at_once) == (2, 13, 1)
    assert reserved(Machine(1), streamed=True)[0].loaders == 0


@pytest.mark.parametrize("resources", [{"gpus_per_trial": 3}, {"cpus_per_trial": 33}, {"workers_per_trial": 33}])
def test_more_than_exists_is_an_error(resources):
    with pytest.raises(InvalidSettings, match=next(iter(resources))):
        reserved(SERVER, **resources)


def test_storage_notices_damage_and_a_failed_write_keeps_the_last_one(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    storage = CheckpointStorage.at(str(tmp_path), "s")
    storage.write("a", b"first")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(StorageError, match="No space left"):
        storage.write("a", b"second")
    assert (storage.read("a"), storage.read("b"), len(list((tmp_path / "s").iterdir()))) == (b"first", None, 1)
    (tmp_path / "s" / "a").write_bytes((tmp_path / "s" / "a").read_bytes()[:-1])
    with pytest.raises(DamagedFile):
        storage.read("a")
