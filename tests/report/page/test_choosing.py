"""What the page says of each model, and which it calls the best."""

import shutil
from dataclasses import replace

from playwright.sync_api import expect

import ablate
from ablate.report.page.document import write_report
from ablate.store.folder import RunFolder, Snapshot
from tests import browser
from tests import fake_runs as fake
from tests.browser import chromium, column, page, show, shows_model  # noqa: F401
from tests.studies import ROOT, command, study, write_study

# ruff: noqa: F811


def test_a_paused_trial_has_its_score_and_epoch_and_no_place_on_the_front(page, tmp_path):
    snapshot = fake.few_models()
    snapshot.records.append(fake.record(6, 0.95, {"model.embed_dim": 12}, status="paused", flops=300_000))
    show(page, tmp_path, snapshot)
    assert [column(page, "#trials", name)[6] for name in ("Status", "Accuracy", "Epochs run")] == [
        "paused",
        "95.00%",
        "1",
    ]
    assert "Trial 6 (paused after epoch 1 of 4)Accuracy 95.00%" in browser.click_model(page, 6)
    expect(page.locator("#model-facts")).to_contain_text("paused after epoch 1 of 4")
    assert page.text_content("#best").startswith("Best: Trial 2")


def test_the_table_of_trials_follows_the_cost_and_a_latency_names_its_runtime(page, tmp_path):
    search = {"cost": "latency", "latency_runtime": "onnx"}
    snapshot = fake.few_models(study={"search": search}, timed_on=("Test CPU", 1, 1))
    fake.timed(snapshot, lambda record: {0: 4, 1: 2, 2: 3, 3: 1}.get(record.trial), runtime="onnx")
    show(page, tmp_path, fake.timed(snapshot, lambda record: 10 + record.trial))

    def front():
        return [trial for trial, status in enumerate(column(page, "#trials", "Status")) if "front" in status]

    assert column(page, "#trials", "Latency (onnxruntime)")[:4] == ["4 ms", "2 ms", "3 ms", "1 ms"]
    assert (front(), column(page, "#front", "Latency (onnxruntime)")) == ([1, 2, 3], ["1 ms", "2 ms", "3 ms"])
    assert page.text_content("#best") == "Best: Trial 2, 85.00% at 3 ms in onnxruntime"
    assert "Latency 2 ms in onnxruntime" in browser.click_model(page, 1)
    page.select_option("#axis", index=2)
    expect(page.locator("#trials")).to_contain_text("Latency (PyTorch)")
    assert (front(), column(page, "#trials", "Latency (PyTorch)")[0]) == ([0, 1, 2], "10 ms")
    page.select_option("#axis", "params")
    expect(page.locator("#trials")).to_contain_text("The front is by Parameters")
    assert front() == [1, 2, 3]


def test_a_budget_can_have_one_comma_and_is_exact(page, tmp_path):
    records = [
        fake.record(n, 0.7 + n / 10, {"model.embed_dim": 8 + n}, flops=f) for n, f in enumerate([50_000, 100_400])
    ]
    show(page, tmp_path, Snapshot(fake.manifest(), records))
    over = "Best within the budget: Trial 0, 70.00% at 50.0 k. Trial 1 is just over, at 100,400"
    answers = {"100,000": over, "100,400": "Best within the budget: Trial 1, 80.00% at 100 k", "100k": over}
    for budget, answer in (answers | {"100,4k": "Type a budget such as 45.2k, 3M or 3,000,000."}).items():
        page.fill("#budget", budget)
        expect(page.locator("#best")).to_have_text(answer)


def test_no_arm_is_best_while_others_wait_for_seeds(page, tmp_path):
    whole = fake.ablation({"dear": ({"model.embed_dim": 48}, [0.7] * 3), "good": ({"model.embed_dim": 8}, [0.9] * 3)})
    show(page, tmp_path, replace(whole, records=whole.records[:-1]))
    assert page.text_content("#best") == "The arms cannot be compared yet: 1 trial to go."
    page.goto("about:blank")
    show(page, tmp_path, whole)
    assert page.text_content("#best").startswith("Best: good, 90.00%")


def test_models_of_timm_of_the_user_and_of_the_backbone_are_each_named(page, tmp_path):
    unset = dict.fromkeys(["model.timm", "model.factory", "model.block", "model.embed_dim"])
    kinds = [{"model.timm": "resnet18"}, {"model.factory": "net.py:Net"}]
    kinds += [{"model.block": block, "model.embed_dim": 8} for block in ("attention", "spatial_mlp")]
    records = [fake.record(n, 0.7 + n / 20, kind, flops=10**n) for n, kind in enumerate(kinds)]
    records = [record.model_copy(update={"factors": unset | record.factors}) for record in records]
    for n in (0, 1):
        records[n] = records[n].model_copy(update={"model": {k[6:]: v for k, v in kinds[n].items()}, "stages": []})
    show(page, tmp_path, Snapshot(fake.manifest(factors=list(unset)), records))
    names = ["resnet18", "net.py:Net", "attention", "spatial_mlp"]
    legend = page.locator("#pareto-figure .legendtext").all_text_contents()
    assert legend == ["front", *(f"model: {name}" for name in names), "embed_dim: 8", "embed_dim: does not apply"]
    for trial, name in enumerate(names):
        page.click(f"#trials [data-model='{trial}'] button")
        shows_model(page, f"Trial {trial}: {name}")


def test_a_cards_study_file_checks_where_it_says_and_repeats_the_score(page, images, tmp_path, capsys):
    (project := tmp_path / "project").mkdir()
    shutil.copy(ROOT / "search_spaces" / "gated_mixer.py", project)
    shutil.copy(images, project)
    content = study(images.name, plugins=["gated_mixer.py"], model={"block": "gated"}, search={"seed": 7})
    command(capsys, "run", write_study(project / "mine.yaml", content), "--out", tmp_path / "run", "--in-process")
    browser.open_report(page, write_report(RunFolder(tmp_path / "run")))
    assert page.text_content("#model-where").startswith("Save it beside your own mine.yaml")
    (project / "pasted.yaml").write_text(page.text_content("#model-yaml"))
    command(capsys, "check", project / "pasted.yaml")
    command(capsys, "run", project / "pasted.yaml", "--out", tmp_path / "again", "--in-process")
    (first,), (again,) = (ablate.load_run(tmp_path / name).snapshot.records for name in ("run", "again"))
    assert (again.seed, again.scores, again.curve[-1].loss) == (7, first.scores, first.curve[-1].loss)
