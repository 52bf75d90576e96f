"""The saved page, in a browser."""

import itertools
import math
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

import ablate
from ablate.analysis.front import front_trials
from ablate.report.page.document import write_report
from ablate.store.folder import RunFolder, Snapshot
from ablate.study.values import parse_quantity
from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, page, show, shows_model  # noqa: F401
from tests.execution.made_up import pretend_run
from tests.studies import ROOT, study, write_study

# ruff: noqa: F811
FRONT = f"{browser.PLOT}.data[0].x"


def download_svg(page, figure):
    with page.expect_download() as download:
        page.locator(f"#{figure}-figure .modebar-btn").first.click()
    assert download.value.suggested_filename.endswith(".svg")
    return ElementTree.parse(download.value.path()).getroot()


def test_choosing_a_model_by_pointer_budget_table_and_keyboard(page, tmp_path):
    show(page, tmp_path, fake.timed(fake.few_models(), lambda r: {0: 4, 1: 2.004}.get(r.trial)))
    assert page.evaluate(FRONT) == [45_234, 2_010_000, 3_004_000]
    assert page.text_content("#best") == "Best: Trial 2, 85.00% at 3.00 M"
    assert page.locator(".modebar-btn").count() == 4 * page.locator(".js-plotly-plot").count()  # none that uploads

    assert "block: attention" in browser.click_model(page, 3)
    shows_model(page, "Trial 3")
    assert "embed_dim: 48" in page.text_content("#model-yaml")
    assert page.locator("#model-stages tbody tr").count() == 2
    assert page.evaluate("document.getElementById('model-curve').data[0].y.at(-1)") == 0.75

    answers = {"45.3k": "budget: Trial 0", "45.1k": "Nothing", "3,000,000": "budget: Trial 1", "x": "Type"}
    answers |= {"3M": "budget: Trial 1", "3.01 M": "budget: Trial 2", "2.01 MFLOPs": "budget: Trial 1"}
    for budget, answer in answers.items():
        page.fill("#budget", budget)
        expect(page.locator("#best")).to_contain_text(answer)
    shows_model(page, "Trial 1")
    page.fill("#budget-slider", "100")
    shows_model(page, "Trial 0")

    texts = ["3M", " 4.5 GFLOPs", "3,000,000", "3,00", "1_000", "2e6", ".5b", "7 params", "1.5", "-3", "3 ms", "k"]
    for text in texts:
        try:
            expected = parse_quantity(text)
        except ValueError:
            expected = None
        assert page.evaluate("text => parseBudget(text, false) || null", text) == expected, text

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
    page.fill("#budget", "2.1 ms")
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
        page.mouse.move(*(place := browser.place_of(page, 2 * index)))
        expect(page.locator("#pareto-figure .hovertext")).to_contain_text(fake.HOSTILE[index])
        page.mouse.click(*place)
        shows_model(page, fake.HOSTILE[index])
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


def test_each_data_set_has_its_own_best_and_the_conditions_come_first(page, tmp_path):
    arms, space = {"attention": {"model.block": "attention"}, "mlp": {}}, {"data.source": ["easy", "hard"]}
    means = {("attention", "easy"): 0.9, ("mlp", "easy"): 0.8, ("attention", "hard"): 0.4, ("mlp", "hard"): 0.5}
    show(page, tmp_path, fake.crossed(arms, space, fake.around(lambda *point: means[point])))
    best = page.text_content("#best")
    assert (
        best.startswith("Best, on each data set: attention, source=easy, 90.00%") and "; mlp, source=hard, 50" in best
    )
    expect(page.locator("#scaling-figure .scatterlayer .trace")).to_have_count(2)
    assert page.locator("#scaling tbody tr").count() == 5
