"""The live page while runs come, go and break, and while the user moves between them."""

import shutil
from dataclasses import replace

from playwright.sync_api import expect

from ablate.store.folder import Snapshot
from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, page, shows_model  # noqa: F401
from tests.execution.made_up import pretend_run
from tests.studies import command, study

# ruff: noqa: F811


def lone_model(name, **fields):
    return Snapshot(fake.manifest(name, **fields), [fake.record(0, 0.95, {"model.embed_dim": 99}, flops=900_000)])


def test_an_overlay_that_is_refused_or_deleted_leaves_the_rest(page, tmp_path):
    arms = {name: ({"model.embed_dim": 8 * n}, [0.7 + n / 20] * 2) for n, name in enumerate(["narrow", "wide"], 1)}
    main = fake.write(tmp_path / "main", fake.ablation(arms, name="main"))
    gone = fake.write(tmp_path / "gone", lone_model("gone"))
    fake.write(tmp_path / "foreign", lone_model("foreign", fingerprint="other"))
    with browser.dashboard(tmp_path, page, "#run=main&with=gone&model=0&of=gone"):
        shows_model(page, "Trial 0 of gone")
        page.click("#overlay summary")
        page.check("#others [value=foreign]")
        reason = page.locator("#others label:has([value=foreign]) .refusal")
        expect(reason).to_contain_text("main and foreign used different data")
        expect(reason).to_be_in_viewport()
        expect(page.locator("#pareto-figure .legendtext")).to_have_text(["main", "gone"])

        shutil.rmtree(gone.path)
        expect(page.locator("#notice")).to_contain_text("Cannot overlay gone")
        shows_model(page, "wide")
        main.write_record(fake.record(0, 0.123, {"model.embed_dim": 8}, arm="narrow"))
        expect(page.locator("#trials")).to_contain_text("12.30%")
        expect(page.locator("#forest table")).to_be_visible()
        expect(page.locator("body.stale")).to_have_count(0)


def test_a_hidden_series_stays_hidden_and_another_run_has_its_own_cost(page, tmp_path):
    def trial(number, block, accuracy, flops):
        return fake.record(number, accuracy, {"model.block": block}, flops=flops)

    records = [trial(0, "attention", 0.8, 1000), trial(1, "spatial_mlp", 0.7, 2000)]
    folder = fake.write(tmp_path / "first", Snapshot(fake.manifest("first", factors=["model.block"]), records))
    fake.write(tmp_path / "second", lone_model("second", study={"search": {"cost": "params"}}))
    with browser.dashboard(tmp_path, page, "#run=first"):
        page.locator("#pareto-figure .traces", has_text="spatial_mlp").locator(".legendtoggle").click()
        browser.wait_until(page, "drawnPoints().length === 1")
        folder.write_record(trial(2, "attention", 0.6, 3000))
        folder.write_record(trial(3, "spatial_mlp", 0.9, 4000))
        browser.wait_for_models(page, 4)
        assert sorted(page.evaluate("drawnPoints().map(point => point.id)")) == [0, 2]
        assert page.locator("#pareto-figure .scatterlayer .point").count() == 2

        page.fill("#budget", "2k")
        page.select_option("#run", "second")
        expect(page.locator("#axis")).to_have_value("params")
        assert (page.text_content("h1"), page.input_value("#budget")) == ("second", "")


def test_a_record_without_scores_and_damaged_predictions_are_named_and_left_out(page, images, tmp_path, capsys):
    content = study(images, ablation={"arms": {"narrow": {}, "wide": {"model.embed_dim": 16}}, "seeds": 3})
    run = pretend_run(content, tmp_path)
    folder = fake.write(tmp_path, replace(run, records=[run.records[1].model_copy(update={"scores": {}})]))
    with browser.dashboard(tmp_path, page):
        assert page.text_content("#damage") == "Left out: 1 damaged file (trials/00001.json)."
        assert browser.column(page, "#trials", "Trial") == list("02345")
        folder.predictions.trial_file(4).write_bytes(b"torn")
        expect(page.locator("#damage")).to_contain_text("(trials/00001.json, predictions/00004.safetensors)")
    assert "trials/00001.json" in command(capsys, "table", tmp_path)
