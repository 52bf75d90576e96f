"""The banner of a launch, in a browser and in the terminal."""

import re
import time
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from ablate.errors import RunFailed
from ablate.execution import progress
from ablate.report.page.document import write_report
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.watching import RunWatcher
from ablate.study.sections import SearchSpec
from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, page  # noqa: F401
from tests.execution.made_up import MadeUp, by_size, confirm_on, halting_in, pretend_run, run_on
from tests.studies import records, start, study, wait_for, write_study

# ruff: noqa: F811
SPACE = {"model.embed_dim": {"choice": [8, 12, 16, 20, 24, 28]}, "model.mlp_ratio": {"choice": [1, 2, 3, 4, 5, 6]}}
EPOCH_SECONDS = 0.25  # at least, with this loss and one step to an epoch
SLOW_LOSS = f"""
import time
from torch.nn.functional import cross_entropy

def loss(logits, targets):
    time.sleep({EPOCH_SECONDS})
    return cross_entropy(logits, targets)
"""


def banner(page):
    return " ".join(page.inner_text("#activity p >> nth=0").split())


@pytest.fixture
def on_the_clock(monkeypatch, tmp_path):
    """Runs a study whose epochs each take a second of a made-up clock. `look(now)` is called once each is told of."""
    clock = SimpleNamespace(now=1.0)
    for module in ("progress", "loop"):
        monkeypatch.setattr(
            f"ablate.execution.{module}.time", SimpleNamespace(monotonic=lambda: clock.now, time=time.time)
        )
    monkeypatch.setattr(progress, "CHECK_SECONDS", 0.005)
    monkeypatch.setattr(progress, "BEAT_SECONDS", -1)
    watcher = RunWatcher(RunFolder(tmp_path / "run"))

    def run(content, look):
        began = clock.now

        class Ticking(MadeUp):
            def poll(self):
                for _ in range(2):  # the first may have been under way
                    wait_for(lambda since=time.time(): watcher.look().heartbeat.written > since)  # noqa: B008
                look(clock.now - began)
                event = super().poll()
                clock.now += event.kind == "epoch"
                return event

        run_on(Ticking(at_once=1), content, tmp_path / "run")
        return clock.now - began

    return run


def banner_at(page, folder, second, seen):
    def look(now):
        if now == second and not seen:
            with browser.dashboard(folder, page):
                seen.append(banner(page))
                page.goto("about:blank")

    return look


def test_a_budget_is_counted_in_seconds_also_once_it_is_raised(page, images, tmp_path, on_the_clock, capsys):
    content = study(images, space=SPACE, train={"epochs": 6}, search={"budget": "20s"})
    first, second = [], []
    spent = on_the_clock(content, banner_at(page, tmp_path, 9, first))
    assert re.fullmatch(r"Running: 9 s of 20 s used; \d complete, \d paused, about 11 s left.", first[0])
    assert any(record.status == "paused" for record in records(tmp_path / "run"))

    content["search"]["budget"] = "40s"
    on_the_clock(content, banner_at(page, tmp_path, 5, second))
    assert re.fullmatch(rf"Running: {spent + 5:g} s of 40 s used; .*, about {35 - spent:g} s left.", second[0])
    said = capsys.readouterr().err
    assert f"Resuming: {spent:g} s of 20 s" not in said and f"Resuming: {spent:g} s of 40 s used" in said
    lines = re.findall(r"; (\d+) s of (\d+) s used; \d+ complete, \d+ paused, about (.*?) left", " ".join(said.split()))
    assert len(lines) > 3 and all(left == f"{int(budget) - int(used)} s" for used, budget, left in lines)
    assert "trials done" not in said and not re.search(r"\[\d+/\d+\]", said)


def test_a_time_limit_bounds_the_time_left_and_outlasts_a_confirmation(page, images, tmp_path, on_the_clock, capsys):
    content = study(images, space=SPACE, search={"trials": 36, "sampler": "random", "time_limit": "15s"})
    seen = []
    assert on_the_clock(content, banner_at(page, tmp_path, 13, seen)) == 16
    assert seen == ["Running: 6 of 36 trials done, 13 s of 15 s used under the time limit, about 2 s left."]
    assert "; 12 s of 15 s used under the time limit; about 3 s left" in " ".join(capsys.readouterr().err.split())

    folder = RunFolder(tmp_path / "run")
    with pytest.raises(RunFailed):
        confirm_on(MadeUp(halting_in(8, by_size)), folder.path, 1)
    confirm_on(MadeUp(), folder.path, 1)
    with browser.dashboard(tmp_path, page):
        assert banner(page).startswith("Stopped at its time limit: 8 of 36 trials done.")
        expect(page.locator("#runs")).to_contain_text("Stopped at its time limit")
    pretend_run(content, folder.path, overrides=["search.trials=9"])
    assert RunWatcher(folder).look().heartbeat is None


def test_the_share_of_slots_in_use_is_weighed_by_time(monkeypatch):
    times = iter([10, 11, 14, 14])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(times)))
    tracker = progress.Tracker(8, [], None)
    tracker.slots = 4
    for record in (fake.record(0, status="running"), fake.record(1, status="running"), fake.record(0)):
        tracker.note(record)
    standing = tracker.standing()
    assert (standing.training, standing.slots_used) == ((1,), (1 * 1 + 2 * 3) / (4 * 4))


def test_trials_that_share_a_worker_and_end_their_epochs_together_do_not_seem_faster(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    tracker = progress.Tracker(16, [], SearchSpec(budget=200))
    tracker.slots = tracker.crowd = 16
    for trial in range(16):
        tracker.note(fake.record(trial, status="running", curve=[]), until=4)
    for trial in range(16):  # 80 s on, each has had 5 s of the worker
        clock.now = 81 + trial / 100
        tracker.note(fake.record(trial, status="running"), until=4)
    assert tracker.standing().seconds_left == 120


def test_sixteen_trials_in_training_leave_room_for_the_results(page, tmp_path):
    names = [f"{trial:03d}-spatial_mlp-mask-c24-d2.2-w4" for trial in range(16)]
    running = [fake.record(trial, status="running", name=name) for trial, name in enumerate(names)]
    folder = fake.write(tmp_path, Snapshot(fake.manifest(), [*running, fake.record(16)]))
    fake.beat(folder, done=1, total=64, training=tuple(range(16)), slots=18, slots_used=0.914)
    browser.open_report(page, write_report(folder))
    assert page.text_content("#load") == "16 of 18 slots in training on 2 CPU cores; 91% on average in this launch."
    assert page.locator(".training button").all_text_contents() == names
    assert page.locator("#activity").bounding_box()["height"] < 300
    assert page.evaluate("(list => list.scrollHeight === list.clientHeight)(document.querySelector('.in-training'))")
    page.set_viewport_size({"width": 390, "height": 700})
    assert page.locator("#activity").bounding_box()["height"] < 500
    assert browser.cut_off(page, ".training > span") == []


def seconds_of(records):
    return sum(record.seconds for record in records)


@pytest.mark.slow
def test_the_banner_of_a_budgeted_search_on_ray_agrees_with_the_records_and_the_clock(page, images, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_LOSS)
    out, log, watcher = tmp_path / "run", tmp_path / "log", RunWatcher(RunFolder(tmp_path / "run"))
    content = study(images, space=SPACE, train={"epochs": 10, "batch_size": 1024, "loss": "slow.py:loss"})
    content["resources"] = {"max_concurrent": 1}
    with browser.dashboard(tmp_path, page):
        for budget in (7, 14):
            before, began, estimates = seconds_of(records(out)), time.monotonic(), 0
            file = write_study(tmp_path / "study.yaml", content | {"search": {"budget": f"{budget}s"}})
            with start(file, "--out", out, log=log) as process:
                try:
                    while process.poll() is None:
                        page.evaluate("refresh()")  # on a loaded machine, the page rests for longer than this lasts
                        text = " ".join(" ".join(page.locator("#activity p").all_text_contents()).split())
                        spent, elapsed = seconds_of(records(out)), time.monotonic() - began
                        if found := re.match(rf"Running: (\d+) s of {budget} s used; (\d+) complete", text):
                            used, complete = map(int, found.groups())
                            assert round(before) <= used <= round(spent) and used - before <= elapsed + 0.5
                            assert complete <= sum(record.status == "complete" for record in records(out))
                            if left := re.search(r"about (\d+) (s|min|h) left", text):
                                seconds = int(left[1]) * {"s": 1, "min": 60, "h": 3600}[left[2]]
                                # One trial spends no faster than the clock, and all that is spent was so in `elapsed`.
                                assert budget - used - 1 <= seconds <= 1 + (budget - used + 1) * elapsed / EPOCH_SECONDS
                                estimates += 1
                        page.wait_for_timeout(250)
                finally:
                    process.terminate()
            assert process.returncode == 0, log.read_text()
            assert estimates and watcher.look().heartbeat is None
            expect(page.locator("#activity")).to_have_count(0)
    assert re.search(r"Resuming: \d+ s of 14 s used", log.read_text())
