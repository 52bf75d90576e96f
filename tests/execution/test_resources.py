from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ablate.errors import InvalidSettings
from ablate.execution.memory_use import allocator_fraction
from ablate.execution.resources import Machine, ResourcePolicy, slots
from ablate.execution.storage import Storage, StorageError, Torn
from ablate.study.sections import ResourcesSpec
from tests.studies import planner_for

SERVER = Machine(32, 2, 80 * 10**9)


def reserved(machine, trials=100, streamed=False, content=None, **resources):
    candidate = planner_for(content or {}, channels=3).candidate({})
    share = ResourcePolicy(ResourcesSpec(**resources), [machine], streamed, [candidate], trials).resources_for(
        candidate
    )
    return share, slots(share, [machine])


def test_the_same_file_uses_gpus_where_there_are_any():
    assert [(a.gpus, at_once) for a, at_once in (reserved(Machine(4)), reserved(SERVER))] == [(0, 4), (0.125, 16)]


def test_few_trials_spread_over_the_cards_and_large_ones_get_more():
    assert reserved(SERVER, trials=2)[0].gpus == 1
    swin = {"data": {"image_size": 224}, "model": {"preset": "swin_tiny"}}
    shares = [reserved(SERVER, content=swin | {"train": {"batch_size": size}})[0].gpus for size in (16, 128, 1024)]
    assert shares == [0.125, 0.25, 1]


@given(st.integers(1, 8), st.integers(1, 80), st.integers(1, 100), st.randoms(use_true_random=False))
def test_trials_start_on_idle_cards_first_and_none_waits_while_there_is_room(cards, cpus, trials, rng):
    """Against a model of Ray, which gives a share to the fullest card that has room for it."""

    def free():
        return {f"{card}": 1 - sum(held.gpus for at, held in running if at == f"{card}") for card in range(cards)}

    machine = Machine(cpus, cards, 80 * 10**9)
    policy, running = ResourcePolicy(ResourcesSpec(), [machine], False, [], trials), []
    while trials:
        idle = sum(room == 1 for room in free().values())
        room = sum(policy.typical.fitting_in(room) for room in free().values())
        most = min(trials, room, slots(policy.typical, [machine]) - len(running))
        count = rng.choice([most, rng.randint(0, most)]) if running else most  # a scheduler may hold some back
        for new in policy.spread(running, [policy.typical] * count):
            running.append((min((room, card) for card, room in free().items() if room > new.gpus - 1e-9)[1], new))
        trials -= count
        assert sum(room == 1 for room in free().values()) == max(idle - count, 0)
        running.pop(rng.randrange(len(running)))


def test_a_large_trial_keeps_its_share_and_the_small_ones_take_the_rest():
    policy = ResourcePolicy(ResourcesSpec(), [SERVER], False, [], 4)
    new = [replace(policy.typical, gpus=share) for share in (1, 0.5, 0.5)]
    assert policy.spread([], new) == new


def test_eight_trials_on_a_card_leave_room_for_their_cuda_contexts():
    card = 24 * 10**9
    assert 0.7 * card < 8 * allocator_fraction(0.125, card) * card < card - 8 * 500_000_000
    assert allocator_fraction(1, card) == 1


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

    storage = Storage.at(str(tmp_path), "s")
    storage.write("a", b"first")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(StorageError, match="No space left"):
        storage.write("a", b"second")
    assert (storage.read("a"), storage.read("b"), len(list((tmp_path / "s").iterdir()))) == (b"first", None, 1)
    (tmp_path / "s" / "a").write_bytes((tmp_path / "s" / "a").read_bytes()[:-1])
    with pytest.raises(Torn):
        storage.read("a")
