"""Runs and exports that the releases wrote. The fixtures are never regenerated."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch

import ablate
from ablate.execution.workers.inline import InlineExecutor
from ablate.store.records import FORMAT_VERSION
from tests.execution.made_up import confirm_on, run_on
from tests.studies import ROOT, command, files_of, records, write_class_folders

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"


def holds(new, old):
    if isinstance(old, dict):
        return all(key == "format_version" or holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.fixture
def copy(tmp_path):
    return lambda name, version=1: shutil.copytree(FIXTURES.with_name(f"format-{version}") / name, tmp_path / name)


@pytest.fixture
def extend(images):
    def extend(folder, *overrides, file=None):
        overrides = [f"data.source={images}", *overrides]
        return run_on(InlineExecutor(), file or folder / "study.yaml", folder, overrides=overrides).records

    return extend


@pytest.mark.parametrize(
    ("name", "version"), [("run", 1), ("ablation", 1), ("interrupted", 1), ("run", 2), ("ablation", 2), ("paused", 2)]
)
def test_a_run_opens_whole_and_reading_changes_no_file(name, version, copy, capsys):
    before = files_of(folder := copy(name, version))
    run = ablate.load_run(folder)
    assert len(run.table) and run.figures and command(capsys, "table", folder)
    assert files_of(folder) == before and run.snapshot.damaged == []
    read = [run.snapshot.manifest, *run.snapshot.records, *run.snapshot.latencies]
    files = [folder / "run.json", *sorted(folder.glob("trials/*")), *folder.glob("latency/*")]
    assert holds([part.model_dump(mode="json") for part in read], [json.loads(file.read_text()) for file in files])
    command(capsys, "report", folder)
    tables = (folder / "trials.csv").read_text(), before[folder / "trials.csv"].decode()
    new, old = (list(csv.DictReader(table.splitlines())) for table in tables)
    assert holds(new, old) if name != "interrupted" else holds(new[:1], old[:1])


@pytest.mark.parametrize("version", [1, 2])
def test_an_export_gives_the_accuracy_that_was_recorded(version, copy, images, tmp_path, capsys):
    folder = copy("run", version)
    assert "Test" in command(capsys, "table", folder)
    command(capsys, "export", folder, "--out", tmp_path / "again")
    old, new, data = ablate.load_model(copy("export", version)), ablate.load_model(tmp_path / "again"), np.load(images)
    (mean,), (std,) = old.preprocessing["mean"], old.preprocessing["std"]
    pixels = (torch.tensor(data["val_images"])[:, None] / 255 - mean) / std
    assert torch.equal(old(pixels), new(pixels))
    accuracy = (old(pixels).argmax(1).numpy() == data["val_labels"]).mean()
    assert accuracy == pytest.approx(ablate.load_run(folder).trials["accuracy"].max())


def test_an_interrupted_search_resumes_and_extends_as_the_first_release_did(copy, extend):
    old = records(folder := copy("interrupted"))
    new = extend(folder, "space.model.block={choice: [spatial_mlp, attention, pooling]}", "search.trials=3")
    assert new[0] == old[0] and new[1].curve[:3] == old[1].curve, "with their timings, so not trained again"
    assert [(record.key, record.curve[-1].loss) for record in new[1:]] == [
        ("2b6f225995f31c12", pytest.approx(1.6720, abs=2e-3)),
        ("4adb96677239fbf9", pytest.approx(1.8022, abs=2e-3)),
    ]


def test_format_2s_checkpoints_of_four_optimisers_end_as_they_did_in_that_release(copy, extend):
    old = records(folder := copy("interrupted", 2))
    new = extend(folder)
    assert [record.curve[:2] for record in new] == [record.curve for record in old], "so not trained again"
    expected = {"scaled_muon": 1.2401, "adamw": 1.6800, "sgd": 2.0135, "lion": 1.6049}
    assert {r.train["optimizer"]: r.curve[-1].loss for r in new} == pytest.approx(expected, abs=2e-3)


def test_format_2s_paused_trials_go_on_with_a_larger_budget(copy, extend):
    old = records(folder := copy("paused", 2))
    new = extend(folder, "search.budget=1h", "search.early_stopping=false")
    assert "paused" in {record.status for record in old} and {record.status for record in new} == {"complete"}
    assert all(later.curve[: len(earlier.curve)] == earlier.curve for earlier, later in zip(old, new, strict=False))


def test_format_2s_ablation_extends_and_confirms(copy, extend, images):
    old = records(folder := copy("ablation", 2))
    extend(folder, "ablation.seeds=3")
    assert confirm_on(InlineExecutor(), folder, 1, [f"data.source={images}"]).records[: len(old)] == old
    assert ablate.load_run(folder).table[["n", "confirm_n"]].values.tolist() == [[3, 1]] * 2


def test_an_ablation_extends_and_confirms_with_its_recipe_although_its_plugin_has_a_new_comment(
    copy, extend, images, tmp_path
):
    old = records(folder := copy("ablation"))
    shutil.copytree(folder / "plugins", tmp_path / "plugins")
    with (tmp_path / "plugins" / "gated_mixer.py").open("a") as plugin:
        plugin.write("# Tidied.\n")
    extend(folder, "ablation.seeds=3", file=shutil.copy(folder / "study.yaml", tmp_path))
    new = confirm_on(InlineExecutor(), folder, 1, [f"data.source={images}"]).records
    assert [(r.key, r.curve) for r in new[:8]] == [(r.key, r.curve) for r in old]
    assert [(r.phase, r.key, r.train) for r in new[8:]] == [
        (p, r.key, r.train) for p in ("main", "confirm") for r in old[6:]
    ]
    assert ablate.load_run(folder).table[["n", "confirm_n"]].values.tolist() == [[3, 1]] * 2


def test_a_plugin_that_changed_since_is_told_from_the_runs_own_copy(copy, extend, tmp_path):
    before = files_of(folder := copy("ablation"))
    plugin = shutil.copytree(folder / "plugins", tmp_path / "plugins") / "gated_mixer.py"
    plugin.write_text(plugin.read_text().replace("return x *", "return x +"))
    with pytest.raises(ablate.InputError, match="the arm block=gated has changed: its outputs differ"):
        extend(folder, file=shutil.copy(folder / "study.yaml", tmp_path))
    assert files_of(folder) == before


def test_a_confirmation_on_an_unknown_test_split_is_kept_and_not_pooled(copy, images):
    old = records(folder := copy("run"))
    new = confirm_on(InlineExecutor(), folder, 1, [f"data.source={images}"]).records
    assert new[:6] == old and [record.train for record in new[6:]] == [old[0].train] * 2
    assert ablate.load_run(folder).table["test_mean"].tolist() == [record.test_accuracy for record in new[6:]]


@pytest.mark.parametrize(
    ("name", "crop_from", "other"), [("cropped", "copy", "original"), ("cropped-streamed", "original", "copy")]
)
def test_a_run_goes_on_cropping_what_it_cropped_whatever_its_cache_is_now(name, crop_from, other, images, tmp_path):
    old = records(folder := shutil.copytree(FIXTURES.parent / "format-2" / name, tmp_path / name))
    moved = [f"data.source={write_class_folders(images, tmp_path / 'photos')}"]
    moved.append(f"data.cache_bytes={1 if crop_from == 'copy' else 10**9}")
    more = [*moved, "space.model.block={choice: [spatial_mlp, pooling]}", "search.trials=2"]

    def launched(*overrides):
        return run_on(InlineExecutor(), folder / "study.yaml", folder, overrides=[*more, *overrides])

    with pytest.raises(ablate.InputError, match=f"data.crop_from: was {crop_from}, now {other}"):
        launched(f"data.crop_from={other}")
    with pytest.raises(ablate.InputError, match=f"data.crop_from: was {crop_from}, now {other}"):
        confirm_on(InlineExecutor(), folder, 1, [*moved, f"data.crop_from={other}"])
    for _ in range(2):  # the second time, from files that today's release wrote
        new = launched()
        assert new.manifest.study["data"]["crop_from"] == crop_from
        assert new.records[0] == old[0] and [record.status for record in new.records] == ["complete"] * 2
    confirmed = confirm_on(InlineExecutor(), folder, 1, moved).records[2:]
    assert confirmed and {(r.status, r.key) for r in confirmed} <= {(r.status, r.key) for r in new.records}


@pytest.mark.parametrize("name", ["run/run.json", "run/trials/00000.json", "export/config.json"])
def test_a_newer_format_is_refused(name, copy):
    folder = copy(name.partition("/")[0])
    (folder.parent / name).write_text(json.dumps({"format_version": FORMAT_VERSION + 1, "unheard of": []}))
    with pytest.raises(ablate.InputError, match=rf"format version {FORMAT_VERSION + 1}.*Upgrade"):
        ablate.load_model(folder) if "export" in name else ablate.load_run(folder)
