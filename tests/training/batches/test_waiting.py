from types import SimpleNamespace

import pytest

from ablate.data.loading import open_dataset
from ablate.study.train import TrainSpec
from ablate.training.batches import batches as module
from ablate.training.batches import waiting
from ablate.training.batches.batches import Batches
from tests.data.made_up import folder, spec


@pytest.fixture
def said(tmp_path, monkeypatch):
    """What is said over three epochs of trials that take turns, by a clock that only decoding and training move."""
    clock, lines, stream = SimpleNamespace(now=0.0), [], module.stream
    monkeypatch.setattr(waiting, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(waiting, "notify", lines.append)
    monkeypatch.setattr(module, "STREAMED_CHUNK", 1)

    def said(decoding, first=0, trials=1, crop="none", cache_bytes=1):
        def slow(*arguments, **options):
            for number, pixels in enumerate(stream(*arguments, **options)):
                clock.now += decoding if number else first
                yield pixels

        monkeypatch.setattr(module, "stream", slow)
        root = folder(tmp_path, {"a": 6, "b": 6}, shape=(12, 12))
        shared = Batches(open_dataset(spec(root, cache_bytes=cache_bytes), cropped=True), "cpu")
        views, recipe = [shared.normalised_by([0], [1]) for _ in range(trials)], TrainSpec(batch_size=1, crop=crop)
        for epoch in range(3):
            for _ in zip(*(batches.train(recipe, 0, epoch) for batches in views), strict=True):
                clock.now += trials
        return lines

    return said


@pytest.mark.parametrize("trials", [1, 8])
def test_slow_loaders_are_reported_once_with_both_settings(said, trials):
    (line,) = said(decoding=1, trials=trials)
    assert "resources.loader_workers (now 0)" in line and "data.cache_bytes to 0.1e9" in line


def test_a_larger_cache_is_not_advised_where_originals_are_cropped(said):
    (line,) = said(decoding=1, crop="resized", cache_bytes=10**6)
    assert "resources.loader_workers" in line and "cache_bytes" not in line


def test_short_waits_and_an_epochs_start_are_not_reported(said):
    assert said(decoding=0.1, first=30) == []


def test_a_host_that_waits_while_the_gpu_works_is_not_reported(said, monkeypatch):
    monkeypatch.setattr(waiting, "is_busy", lambda device: True)
    assert said(decoding=5) == []
