"""The page, saved and live, as a user meets it. These tests share one browser, which is why they share a file."""

import itertools
import math
import shutil
import subprocess
import sys
import threading
from urllib.parse import urlsplit
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

import ablate
from ablate.analysis.budgets import as_typed
from ablate.analysis.front import front_trials
from ablate.report.page.document import write_report
from ablate.report.server import live
from ablate.store.folder import RunFolder, Snapshot
from ablate.study.values import parse_quantity
from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, page  # noqa: F401
from tests.execution.made_up import pretend_run
from tests.studies import ROOT, study, wait_for, write_study

# ruff: noqa: F811
FRONT = f"{browser.PLOT}.data[0].x"


def show(page, tmp_path, snapshot, view=""):
    browser.open_report(page, write_report(fake.write(tmp_path / "run", snapshot)), view)


def download_svg(page, figure):
    with page.expect_download() as download:
        page.locator(f"#{figure}-figure .modebar-btn").first.click()
    assert download.value.suggested_filename.endswith(".svg")
    return ElementTree.parse(download.value.path()).getroot()


def shows_model(page, name):
    expect(page.locator("#model-name")).to_have_text(name)


def few_models(**fields):
    records = [
        fake.record(0, 0.70, {"model.embed_dim": 8}, flops=45_234, params=5000),
        fake.record(1, 0.80, {"model.embed_dim": 16}, flops=2_010_000, params=3000),
        fake.record(2, 0.85, {"model.embed_dim": 32}, flops=3_004_000, params=9000),
        fake.record(3, 0.75, {"model.embed_dim": 48, "model.block": "attention"}, flops=5_000_000, params=1000),
        fake.record(4, 0.90, {"model.embed_dim": 64}, flops=1_000_000, status="stopped", reason="too slow"),
        fake.record(5, status="failed", reason="out of memory"),
    ]
    return Snapshot(fake.manifest(**fields), records)


def test_choosing_a_model_by_pointer_budget_table_and_keyboard(page, tmp_path):
    show(page, tmp_path, fake.timed(few_models(), lambda r: {0: 4, 1: 2.004}.get(r.trial)))
    assert page.evaluate(FRONT) == [45_234, 2_010_000, 3_004_000]
    assert page.text_content("#best") == "Best: Trial 2, 85.00% at 3.00 M"
    assert page.locator(".modebar-btn").count() == 4 * page.locator(".js-plotly-plot").count()  # none that uploads

    assert "block: attention" in browser.click_model(page, 3)
    shows_model(page, "Trial 3")
    assert "embed_dim: 48" in page.text_content("#model-yaml")
    assert page.locator("#model-stages tbody tr").count() == 2
    assert page.evaluate("document.getElementById('model-curve').data[0].y.at(-1)") == 0.75

    answers = {"45.2k": "budget: Trial 0", "45.1k": "Nothing", "3,000,000": "budget: Trial 1", "x": "Type"}
    answers |= {"3M": "budget: Trial 1", "3.00 M": "budget: Trial 2", "2.01 MFLOPs": "budget: Trial 1"}
    for budget, answer in answers.items():
        page.fill("#budget", budget)
        expect(page.locator("#best")).to_contain_text(answer)
    shows_model(page, "Trial 1")
    page.fill("#budget-slider", "100")
    shows_model(page, "Trial 0")

    for text in [
        "3M",
        " 4.5 GFLOPs",
        "3,000,000",
        "3,000",
        "1_000",
        "2e6",
        ".5b",
        "7 params",
        "1.5",
        "-3",
        "3 ms",
        "k",
    ]:
        try:
            expected = parse_quantity(text)
        except ValueError:
            expected = None
        assert page.evaluate("text => parseBudget(text, false) || null", text) == expected, text
        assert page.evaluate("text => asTyped(text)", text) == as_typed(text)

    page.locator("#plot").press("ArrowRight")
    shows_model(page, "Trial 1")
    page.locator("#front tbody button").last.press("Enter")
    shows_model(page, "Trial 2")
    page.click("#front td >> text=45.2 k")
    shows_model(page, "Trial 0")

    page.select_option("#axis", "params")
    expect(page.locator("#front td:first-child")).to_have_text(["3", "1", "2"])
    assert page.evaluate(FRONT) == [1000, 3000, 9000]
    page.select_option("#axis", index=2)
    expect(page.locator("#axis-notes")).to_contain_text("batch 1 on Test CPU")
    assert (page.evaluate(FRONT), browser.plotted(page)) == ([2.004], [0, 1])
    page.fill("#budget", "2 ms")
    shows_model(page, "Trial 1")

    for heading, order in [("FLOPs", "054123"), ("Accuracy", "031245"), ("Accuracy", "421305")]:
        page.click(f"#trials th >> text={heading}")
        assert "".join(page.locator("#trials td:first-child").all_text_contents()) == order
    page.click("#trials td >> text=failed")
    expect(page.locator("#model-facts")).to_contain_text("out of memory")
    assert "Median latency" in "".join(download_svg(page, "pareto").itertext())
    page.reload()
    shows_model(page, "Trial 5")


def test_hostile_names_stay_text(page, tmp_path):
    arms = {name: ({"model.block": name}, [0.7 + i / 20, 0.71 + i / 20]) for i, name in enumerate(fake.HOSTILE)}
    snapshot = fake.ablation(arms, name=fake.HOSTILE[0])
    data = snapshot.manifest.data.model_copy(update={"classes": fake.HOSTILE})
    show(page, tmp_path, Snapshot(snapshot.manifest.model_copy(update={"data": data}), snapshot.records))
    assert page.text_content("h1") == fake.HOSTILE[0]
    svg = download_svg(page, "forest")
    for index, name in enumerate(fake.HOSTILE):
        assert name in page.text_content("#provenance dl")
        assert f"block: {name}" in page.locator("#pareto-figure .legendtext").all_text_contents()
        assert name in page.locator("#pareto-figure .annotation-text").all_text_contents()
        assert name in page.text_content("#forest-figure")
        assert name in "".join(svg.itertext())
        assert page.locator("#forest td:first-child").nth(index).text_content() == name
    for index in (0, 1):
        page.mouse.move(0, 0)
        page.wait_for_selector("#pareto-figure .hovertext", state="detached")
        assert fake.HOSTILE[index] in browser.click_model(page, 2 * index)
    assert page.locator("img, main b").count() == 0
    assert page.evaluate("window.hacked") is None


def test_a_run_where_all_failed_opens_on_the_reasons(page, tmp_path):
    show(page, tmp_path, Snapshot(fake.manifest(), [fake.record(0, status="failed", reason="out of memory")]))
    assert "There is no front" in page.text_content("#no-front")
    assert page.locator("#failures >> text=out of memory").bounding_box()["y"] < 400


@pytest.mark.slow
def test_among_2000_points_a_click_on_the_front_finds_it(page, tmp_path):
    snapshot = fake.search(2000)
    fake.write(tmp_path, snapshot)
    with browser.dashboard(tmp_path, page):
        assert len(browser.plotted(page)) == 1800
        places = {record.trial: browser.place_of(page, record.trial) for record in front_trials(snapshot)}
        chosen = []
        for trial, (x, y) in places.items():
            nearest = sorted(math.dist((x, y), place) for place in places.values())[1]
            if nearest > 2:  # or no pointer could tell the two apart
                page.mouse.click(x, y + 4 * (nearest > 12))  # the crowd lies under a marker's lower half
                chosen.append((trial, int(page.evaluate("location.hash").rpartition("=")[2])))
        assert len(chosen) >= 20 and all(meant == found for meant, found in chosen), chosen
        shows_model(page, f"Trial {chosen[-1][0]}")
        assert page.locator("#front tbody tr").count() == len(places)
        assert browser.hidden_rows(page, "#front") == 0


def test_on_a_phone_a_swipe_scrolls_and_a_tap_chooses(chromium, tmp_path):
    with browser.watched_page(chromium, 390, 700, has_touch=True, is_mobile=True) as page:
        show(page, tmp_path, fake.search(40))
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        cheapest = front_trials(fake.search(40))[0].trial
        page.touchscreen.tap(*browser.place_of(page, cheapest))
        shows_model(page, f"Trial {cheapest}")
        ranges, top = browser.axis_ranges(page), page.evaluate("scrollY")
        browser.swipe(page, 200, 420, 200)
        browser.wait_until(page, f"scrollY > {top + 100}")
        assert browser.axis_ranges(page) == ranges


def test_all_48_arms_show_also_in_print(page, tmp_path):
    space = {"model.embed_dim": [8, 12, 16, 24], "model.mlp_ratio": [1, 2, 4], "train.lr": [1, 2, 3, 4]}
    show(page, tmp_path, fake.grid(space, lambda *values: 0.7 + sum(values) / 200, seeds=3))
    assert page.locator("#forest tbody tr").count() == 48
    assert browser.hidden_rows(page, "#forest") == 0
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert browser.hidden_rows(page, "main") == 0
    expect(page.locator("#trials tbody tr").last).to_be_visible()
    widths = page.evaluate("[...document.querySelectorAll('.main-svg, table')].map(node => node.clientWidth)")
    assert max(widths) <= 700


def test_ten_arms_of_one_block_are_named_at_any_width(page, tmp_path):
    arms = {f"act=kind_{n}": ({"model.act": f"kind_{n}"}, [0.8 + n / 300, 0.803 + n / 300]) for n in range(10)}
    show(page, tmp_path, fake.ablation(arms))
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        browser.wait_until(page, f"Math.abs({browser.PLOT}._fullLayout.width - {browser.PLOT}.offsetWidth) < 2")
        labels = page.locator("#pareto-figure .annotation-text")
        assert sorted(labels.all_text_contents()) == list(arms)
        boxes = [label.bounding_box() for label in labels.all()]
        for a, b in itertools.combinations(boxes, 2):
            assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= 0.9 * a["height"]


def test_a_mailed_report_has_no_path_tells_one_story_and_its_card_rebuilds_the_model(page, images, tmp_path):
    (project := tmp_path / "my project").mkdir()
    shutil.copy(ROOT / "search_spaces" / "gated_mixer.py", project)
    content = study(shutil.copy(images, project), plugins=["gated_mixer.py"], model={"window_size": 4})
    content["ablation"] = {"arms": {"plain": {}, "padded": {"model.block": "gated", "model.shift": "pad"}}, "seeds": 2}
    content["resources"] = {"storage": str(tmp_path / "shared disk")}
    run = pretend_run(write_study(project / "small.yaml", content), tmp_path / "run")
    folder, padded = RunFolder(tmp_path / "run"), next(record for record in run.records if record.arm == "padded")
    reason = f"OSError: cannot open '{tmp_path}/a b/c.bin' from /home/someone/code.py"
    folder.write_record(run.records[-2].model_copy(update={"status": "failed", "reason": reason, "scores": {}}))
    browser.open_report(page, write_report(folder), f"#model={padded.trial}")
    page.click("#provenance summary")
    assert "cannot open '…/c.bin' from …/code.py" in page.inner_text("main")
    for private in (tmp_path.name, "my project", "someone"):
        assert private not in folder.report_file.read_text()

    assert padded.traits["shift"] == "none"
    assert "shift: pad" in page.locator("#pareto-figure .legendtext").all_text_contents()
    assert "shift: pad changes nothing in this model" in page.text_content("#model-facts")

    (project / "pasted.yaml").write_text(page.text_content("#model-yaml"))
    (again,) = pretend_run(project / "pasted.yaml", tmp_path / "again").records
    assert (again.key, again.flops) == (padded.key, padded.flops)
    assert ablate.load_run(tmp_path / "again").snapshot.manifest.data == run.manifest.data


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
    fake.write(tmp_path / "first", few_models(name="first"))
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
        expect(page.locator("#problem")).to_contain_text("used different data")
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
    fake.write(tmp_path / "a", few_models())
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
