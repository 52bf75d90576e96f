"""The dispatcher's decisions, with made-up workers in place of Ray's actors."""

import asyncio
from types import SimpleNamespace

import pytest
import ray

from ablate.execution.events import Event
from ablate.execution.ray import dispatcher
from ablate.execution.ray.dispatcher import Dispatcher, Submission
from ablate.execution.ray.remote import WorkerSetup


class Actor:
    """A trial ends once `cluster.ending` holds it."""

    def __init__(self, cluster):
        self.cluster, self.trials, self.is_alive, self.is_warm = cluster, set(), True, asyncio.Event()
        for name in ("warm_up", "change", "advance"):
            setattr(self, name, SimpleNamespace(remote=getattr(self, f"_{name}")))
        self.fails = cluster.fails(len(cluster.actors))
        cluster.actors.append(self)

    async def _warm_up(self):
        await (asyncio.sleep(0) if self.fails or not self.cluster.is_slow else self.is_warm.wait())
        if self.fails:
            raise ray.exceptions.RayActorError()

    async def _change(self, setup, leaving, joining):
        self.trials = self.trials - set(leaving) | set(joining)
        return []

    async def _advance(self, *_):
        await asyncio.sleep(0)
        if not self.is_alive:
            raise ray.exceptions.RayActorError()
        ended, self.trials = self.trials & self.cluster.ending, self.trials - self.cluster.ending
        return [Event(trial, "complete") for trial in ended]


@pytest.fixture
def cluster(monkeypatch):
    cluster = SimpleNamespace(actors=[], ending=set(), is_slow=False, fails=lambda number: False)
    options = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda: Actor(cluster)))
    fake = SimpleNamespace(
        remote=lambda _: options, kill=lambda a: setattr(a, "is_alive", False), exceptions=ray.exceptions
    )
    monkeypatch.setattr(dispatcher, "ray", fake)
    return cluster


async def settle():
    for _ in range(200):
        await asyncio.sleep(0)


async def started(workers, loads):
    """The dispatcher, and each task's first events."""
    await (running := Dispatcher()).configure(WorkerSetup(None, None, None, 60))
    await running.scale({"num_gpus": 1}, workers, workers)
    news = [asyncio.create_task(running.follow(Submission(n, n, load, None))) for n, load in enumerate(loads)]
    await settle()
    return running, news


def held(cluster):
    return [sorted(actor.trials) for actor in cluster.actors if actor.is_alive]


def test_the_first_card_to_start_leaves_the_others_their_share_and_a_waiting_task_takes_the_first_room(cluster):
    async def scenario():
        cluster.is_slow = True
        await started(2, [1 / 3] * 7)
        cluster.actors[1].is_warm.set()
        await settle()
        assert list(map(len, held(cluster))) in ([0, 3], [0, 2])
        cluster.actors[0].is_warm.set()
        await settle()
        assert list(map(len, held(cluster))) == [3, 3]
        cluster.ending.add(held(cluster)[0][0])
        await settle()
        assert list(map(len, held(cluster))) == [3, 3] and 6 in held(cluster)[0]

    asyncio.run(scenario())


@pytest.mark.parametrize(("trials", "kind"), [(1, "crashed"), (2, "lost")])
def test_a_dead_worker_is_replaced_and_only_a_trial_that_was_alone_is_blamed(cluster, trials, kind):
    async def scenario():
        _, news = await started(1, [0.5] * trials)
        cluster.actors[0].is_alive = False
        await settle()
        assert [[event.kind for event in each.result()] for each in news] == [[kind]] * trials
        assert held(cluster) == [[]]

    asyncio.run(scenario())


def test_a_card_that_cannot_start_fails_no_trial_unless_it_is_the_last(cluster):
    async def scenario(workers):
        _, news = await started(workers, [0.25] * 4)
        return {event.kind for each in news for event in each.result()}, held(cluster)

    cluster.fails = lambda number: number > 0
    assert asyncio.run(scenario(2)) == ({"notice"}, [[0, 1, 2, 3]]) and len(cluster.actors) == 4
    assert asyncio.run(scenario(1))[0] == {"crashed"}


def test_idle_workers_give_their_cards_back_and_come_again(cluster, monkeypatch):
    async def scenario():
        running, _ = await started(3, [1])
        while len(held(cluster)) > 1:
            await asyncio.sleep(0.001)
        monkeypatch.setattr(dispatcher, "IDLE_SECONDS", 60)
        later = asyncio.create_task(running.follow(Submission(9, 9, 1, None)))
        await settle()
        assert held(cluster) == [[0], [9]] and not later.done()
        await running.release(0)
        await settle()
        assert held(cluster) == [[], [9]]

    monkeypatch.setattr(dispatcher, "IDLE_SECONDS", 0.001)
    asyncio.run(asyncio.wait_for(scenario(), 30))
