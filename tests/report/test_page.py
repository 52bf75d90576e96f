from xml.etree import ElementTree

from ablate.report.page import write_report
from ablate.store.folder import Snapshot
from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, page  # noqa: F401

# ruff: noqa: F811


def show(page, tmp_path, snapshot):
    browser.open_report(page, write_report(fake.write(tmp_path / "run", snapshot)))


def download_svg(page, figure):
    with page.expect_download() as download:
        page.locator(f"#{figure}-figure .modebar-btn").first.click()
    assert download.value.suggested_filename.endswith(".svg")
    return ElementTree.parse(download.value.path()).getroot()


def test_choosing_a_model(page, tmp_path):
    records = [
        fake.record(0, 0.70, {"model.embed_dim": 8}, flops=900_000, params=5000),
        fake.record(1, 0.80, {"model.embed_dim": 16}, flops=2_010_000, params=3000),
        fake.record(2, 0.85, {"model.embed_dim": 32}, flops=10_000_000, params=9000),
        fake.record(3, 0.75, {"model.embed_dim": 48, "model.block": "attention"}, flops=5_000_000, params=1000),
        fake.record(4, 0.90, {"model.embed_dim": 64}, flops=1_000_000, status="stopped", reason="too slow"),
        fake.record(5, status="failed", reason="out of memory"),
    ]
    show(page, tmp_path, fake.timed(Snapshot(fake.manifest(), records), lambda r: {0: 4, 1: 2}.get(r.trial)))
    front = f"{browser.PLOT}.data[0].x"
    assert page.evaluate(front) == [900_000, 2_010_000, 10_000_000]
    assert page.text_content("#best") == "Best: Trial 2, 85.00% at 10.0 M"
    assert page.locator(".modebar-btn").count() == 4 * page.locator(".js-plotly-plot").count()  # none that uploads

    assert "block: attention" in browser.click_model(page, 3)
    assert page.text_content("#model-name") == "Trial 3"
    assert "embed_dim: 48" in page.text_content("#model-yaml")
    assert page.locator("#model-stages tr").count() == 2
    assert page.evaluate("document.getElementById('model-curve').data[0].y.at(-1)") == 0.75

    for budget, answer in [("2.01M", "budget: Trial 1"), ("2e6", "budget: Trial 0"), ("1k", "Nothing"), ("x", "Type")]:
        page.fill("#budget", budget)
        assert answer in page.text_content("#best")
    page.fill("#budget-slider", "150")
    assert "budget: Trial 1" in page.text_content("#best")

    page.select_option("#axis", "Parameters")
    assert page.evaluate(front) == [1000, 3000, 9000]
    page.select_option("#axis", index=2)
    assert (page.evaluate(front), browser.plotted(page)) == ([2], [0, 1])
    assert "batch 1 on Test CPU" in page.text_content("#axis-notes")

    for heading, order in [("FLOPs", "504132"), ("Accuracy", "031245"), ("Accuracy", "421305")]:
        page.click(f"#trials th >> text={heading}")
        assert "".join(page.locator("#trials td:first-child").all_text_contents()) == order
    page.click("#trials td >> text=failed")
    assert "out of memory" in page.text_content("#model-facts")
    assert "Median latency" in "".join(download_svg(page, "pareto").itertext())


def test_hostile_names_stay_text(page, tmp_path):
    arms = {name: ({"model.block": name}, [0.7 + i / 20, 0.71 + i / 20]) for i, name in enumerate(fake.HOSTILE)}
    snapshot = fake.ablation(arms, name=fake.HOSTILE[0])
    data = snapshot.manifest.data.model_copy(update={"classes": fake.HOSTILE})
    show(page, tmp_path, Snapshot(snapshot.manifest.model_copy(update={"data": data}), snapshot.records))
    assert page.text_content("h1") == fake.HOSTILE[0]
    svg = download_svg(page, "forest")
    for index, name in enumerate(fake.HOSTILE):
        assert name in page.text_content("#provenance dl")
        assert name in page.locator("#pareto-figure .legendtext").all_text_contents()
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
    assert "There is no front" in page.text_content(".warning")
    assert page.locator("#failures >> text=out of memory").bounding_box()["y"] < 400


def test_a_big_search_fits_a_phone(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    show(page, tmp_path, fake.search(320))
    assert len(browser.plotted(page)) == 288
    assert page.evaluate("document.documentElement.scrollWidth") == 390
