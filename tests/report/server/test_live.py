"""The live page, in a browser."""

import shutil
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from ablate.report.server import live
from ablate.store.folder import RunFolder, Snapshot
from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, page, shows_model  # noqa: F401
from tests.studies import ROOT, study, wait_for, write_study

# ruff: noqa: F811


def test_it_waits_for_runs_follows_one_and_keeps_what_the_user_did(page, tmp_path):
    snapshot = fake.search(6, mixed=False, name=fake.HOSTILE[0])
    last = snapshot.records.pop()
    running = last.model_copy(update={"status": "running", "scores": {}, "curve": last.curve[:1]})
    tuning = fake.record(9, phase="tune", arm="wide", status="running")
    with browser.dashboard(tmp_path / "runs", page):
        expect(page.locator("#notice")).to_contain_text("no run")
        staged = fake.write(tmp_path / "staged", Snapshot(snapshot.manifest, [*snapshot.records, running, tuning]))
        fake.beat(staged, done=6, total=16, training=(5, 9), seconds_left=400)
        (tmp_path / "runs" / "team").mkdir(parents=True)
        folder = RunFolder(staged.path.rename(tmp_path / "runs" / "team" / "live"))
        expect(page.locator("#activity")).to_contain_text("Running: 6 of 16 trials done, about 7 min left.")
        expect(page.locator(".training")).to_contain_text(["trial-5 epoch 2 of 4", "trial-9 (tuning, wide, seed 0)"])
        expect(page.locator("h1")).to_have_text(fake.HOSTILE[0])
        expect(page.locator("#run")).to_have_value("team/live")
        page.click("#trials th >> text=FLOPs")
        page.click(".training button")
        shows_model(page, "Trial 5")
        zoom, asked = browser.zoom_in(page), []

        page.on("request", lambda request: asked.append(urlsplit(request.url).path))
        folder.write_record(running.model_copy(update={"curve": last.curve[:3]}))
        expect(page.locator(".training").first).to_contain_text("epoch 4 of 4")
        assert len(page.get_attribute(".training polyline", "points").split()) == 3
        browser.wait_until(page, "document.getElementById('model-curve').data[0].x.length === 3")
        assert not {"/parts/front", "/parts/results"} & set(asked)

        folder.write_record(last)
        browser.wait_for_models(page, 6)
        expect(page.locator("#trials")).not_to_contain_text("running")
        assert browser.axis_ranges(page) == zoom
        expect(page.locator("#trials th[aria-sort]")).to_have_text("FLOPs")
        shows_model(page, "Trial 5")


def test_the_address_holds_the_view_and_an_overlay_opens_the_run_that_was_clicked(page, tmp_path):
    fake.write(tmp_path / "first", fake.few_models(name="first"))
    second = [fake.record(0, 0.95, {"model.embed_dim": 99}, flops=900_000, params=20_000)]
    fake.write(tmp_path / "second", Snapshot(fake.manifest("second"), second))
    (broken := fake.write(tmp_path / "broken", fake.search(0))).manifest_copy.unlink()
    broken.manifest_file.write_text("{")
    fake.write(tmp_path / "other data", fake.search(3, name="newest", fingerprint="other"))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    def is_at(run, cost, budget, model):
        expect(page.locator("h1")).to_have_text(run)
        shows_model(page, model)
        assert (page.input_value("#axis"), page.input_value("#budget")) == (cost, budget)

    with browser.dashboard(tmp_path, page):
        expect(page.locator("#runs")).to_contain_text("is damaged")
        page.click("#runs >> text=first")
        is_at("first", "flops", "", "Trial 2")
        page.select_option("#axis", "params")
        page.fill("#budget", "4k")
        is_at("first", "params", "4k", "Trial 1")
        browser.click_model(page, 0)
        is_at("first", "params", "4k", "Trial 0")
        assert page.url.endswith("#run=first&cost=params&budget=4k&model=0")
        page.reload()
        is_at("first", "params", "4k", "Trial 0")
        page.go_back()
        is_at("first", "params", "4k", "Trial 1")

        page.click("#overlay summary")
        page.check("#others [value=second]")
        expect(page.locator("#pareto-figure .legendtext")).to_have_text(["first", "second"])
        browser.click_model(page, 0, "second")
        shows_model(page, "Trial 0 of second")
        assert "embed_dim: 99" in page.text_content("#model-yaml")
        page.check("#others [value='other data']")
        expect(page.locator("#others")).to_contain_text("used different data")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.slow
def test_slow_answers_only_slow_the_updates(page, tmp_path, monkeypatch):
    snapshot = fake.search(4, mixed=False)
    folder, front = fake.write(tmp_path, Snapshot(snapshot.manifest, snapshot.records[:1])), live.PARTS["front"]

    def slowly(runs):
        """By the time that it answers, the page has been due to ask again, and the run has moved on."""
        part = front(runs)
        if snapshot.records[2:]:
            folder.write_record(snapshot.records.pop())
            threading.Event().wait(2.5)
        return part

    monkeypatch.setitem(live.PARTS, "front", slowly)
    with browser.dashboard(tmp_path, page):
        assert browser.plotted(page) == [0]
        browser.wait_for_models(page, 3)


@pytest.mark.slow
def test_a_lost_run_or_server_gets_a_notice_and_the_page_recovers(page, tmp_path):
    fake.write(tmp_path / "other", fake.search(2, name="other"))
    folder, notice = fake.write(tmp_path / "viewed", fake.search(3, name="viewed")), page.locator("#notice")
    fake.beat(folder)
    with browser.dashboard(tmp_path, page, "#run=viewed") as address:
        expect(page.locator("#activity")).to_be_visible()
    expect(notice).to_contain_text("The server does not answer")
    expect(page.locator("#activity")).to_be_hidden()
    with browser.dashboard(tmp_path, port=urlsplit(address).port):
        expect(notice).to_be_hidden()
        folder.manifest_copy.unlink()
        folder.manifest_file.write_text("{")
        expect(notice).to_contain_text("is damaged")
        shutil.rmtree(folder.path)
        expect(notice).to_contain_text("there is no run named viewed")
        assert (page.text_content("h1"), page.input_value("#run")) == ("viewed", "viewed")


def test_the_token_opens_the_page_and_leaves_the_address(page, tmp_path, monkeypatch):
    monkeypatch.setenv("ABLATE_TOKEN", "sesame")
    fake.write(tmp_path / "a", fake.few_models())
    with browser.dashboard(tmp_path) as address:
        page.goto(f"{address}#run=a&model=1")
        for token in ("barley", "sesame"):
            expect(page.locator("#content")).to_have_count(0)
            page.fill("[name=token]", token)
            with page.expect_navigation():
                page.click("button")
        shows_model(page, "Trial 1")
        assert "sesame" not in page.url


KILLED = """
import sys, time
from tests.execution.made_up import MadeUp, by_size, run_on

def stalling(record, resources):
    for event in by_size(record, resources):
        yield event
        while record.trial == 1:
            time.sleep(1)

executor = MadeUp(stalling, at_once=1)
executor.dashboard = "http://127.0.0.1:1"
run_on(executor, *sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs kill -9")
@pytest.mark.slow
def test_a_killed_study_reads_as_interrupted(page, images, tmp_path):
    content = study(images, space={"model.embed_dim": {"choice": [8, 16, 24]}}, search={"sampler": "random"})
    command = [sys.executable, "-c", KILLED, write_study(tmp_path / "study.yaml", content), tmp_path / "run"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            wait_for(RunFolder(tmp_path / "run").record_file(1).exists, process)
            with browser.dashboard(tmp_path, page):
                expect(page.locator("#activity")).to_contain_text("Running: 1 of 3 trials done, about")
                expect(page.locator("#activity a")).to_have_text("Ray dashboard")
                process.kill()
                expect(page.locator("#activity")).to_contain_text("Interrupted: 1 of 3 trials done.")
                expect(page.locator("#trials")).to_contain_text("interrupted")
                assert "running" not in page.inner_text("#content").lower()
                assert page.locator("#activity a").count() == 0
        finally:
            process.kill()
