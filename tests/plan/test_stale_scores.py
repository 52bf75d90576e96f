"""No score is shown that the present study would not give, and none rests on a damaged file."""

import shutil

import pytest

import ablate
from ablate.commands.export import export_run
from ablate.errors import InputError, InvalidSettings, RunFailed
from ablate.execution.workers.inline import InlineExecutor
from ablate.models.family import Architecture
from ablate.report.tables.result import result_table
from ablate.store.folder import RunFolder
from tests.execution.harm import deleted, swapped, torn, zeroed
from tests.execution.made_up import MadeUp, by_size, confirm_on, ends, pretend_run, run_on
from tests.studies import ROOT, files_of, records, study, without_timings

ARMS = {"space": {"model.block": {"choice": ["spatial_mlp", "pooling"]}}}


def ablation(source, seeds=2, **data):
    train = {"epochs": 1, "batch_size": 15}
    return study(source, data={"group": "none"} | data, train=train, ablation={"seeds": seeds}, **ARMS)


def table(out):
    return ablate.load_run(out).table


def notes(out):
    return "\n".join(result_table(RunFolder(out).read()).notes)


def confirmed(content, out, seeds=2):
    run_on(InlineExecutor(), content, out)
    confirm_on(InlineExecutor(), out, seeds)
    return table(out)


@pytest.fixture(scope="module")
def original(sources, tmp_path_factory):
    confirmed(ablation(sources["clean"]), out := tmp_path_factory.mktemp("original") / "run")
    return out


@pytest.fixture
def out(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize(
    ("source", "edit"), [("clean", {"group": "patient_id"}), ("clean", {"fit": "crop"}), ("noisy", {})]
)
def test_test_scores_follow_the_study(source, edit, sources, out, tmp_path):
    before, content = table(out), ablation(sources[source], **edit)
    run_on(InlineExecutor(), content, out)
    assert "test_mean" not in table(out) and "4 fresh seeds scored on another test split" in notes(out)
    after = confirmed(content, out)
    assert after.equals(confirmed(content, tmp_path / "fresh")) and not after.test_mean.equals(before.test_mean)
    assert len(ablate.load_run(out).predictions(records(out)[-1].trial, "test")) == (20 if "group" in edit else 40)
    run_on(InlineExecutor(), ablation(sources["clean"]), out)
    assert table(out).equals(before) and len(records(out)) == 12


def test_a_fit_that_changes_no_image_keeps_the_test_scores(images, tmp_path):
    pretend_run(ablation(images), tmp_path)
    confirm_on(MadeUp(), tmp_path, 2)
    before = table(tmp_path)
    pretend_run(ablation(images, fit="pad"), tmp_path)
    assert "test_mean" in before and table(tmp_path).equals(before)


def test_a_test_split_that_breaks_hides_its_scores_and_stops_no_run(sources, out, tmp_path):
    moved = shutil.copytree(sources["clean"].parent, tmp_path / "moved")
    run_on(InlineExecutor(), ablation(moved / "labels.csv"), out)
    assert "test_mean" in table(out)
    (moved / "test3.png").write_bytes(b"torn")
    run_on(InlineExecutor(), ablation(moved / "labels.csv"), out)
    assert "test_mean" not in table(out)


@pytest.mark.parametrize("setting", ["group=patient_id", "fit=pad", "layout=literal", "seed=1"])
def test_confirm_changes_no_setting_of_the_data(setting, out):
    before = files_of(out)
    with pytest.raises(InputError, match=f"data.{setting.partition('=')[0]}: was .*change it in the study"):
        confirm_on(InlineExecutor(), out, 2, [f"data.{setting}"])
    assert files_of(out) == before


def test_confirm_leaves_the_groups_of_the_main_intervals(sources, tmp_path):
    sheet = shutil.copytree(sources["clean"].parent, tmp_path / "data") / "labels.csv"
    pretend_run(ablation(sheet, group="patient_id"), tmp_path / "run")
    sheet.write_text(sheet.read_text().replace("val-1\n", "val-0\n"))
    with pytest.raises(InputError, match="the values of patient_id have changed"):
        confirm_on(MadeUp(), tmp_path / "run", 2)


@pytest.mark.parametrize(("was_confirmed", "has_moved"), [(True, False), (False, False), (True, True)])
def test_confirm_takes_a_moved_source_and_no_other(was_confirmed, has_moved, sources, tmp_path):
    home, out = shutil.copytree(sources["clean"].parent, tmp_path / "home"), tmp_path / "run"
    pretend_run(ablation(home / "labels.csv"), out)
    if was_confirmed:
        confirm_on(MadeUp(), out, 2)
    if has_moved:
        shutil.rmtree(home)
    before = files_of(out)
    with pytest.raises(InputError, match=r"noisy.labels.csv does not hold the test split of .*home"):
        confirm_on(MadeUp(), out, 2, [f"data.source={sources['noisy']}"])
    assert files_of(out) == before
    assert len(confirm_on(MadeUp(), out, 2, [f"data.source={sources['clean']}"]).records) == 8
    assert f"The test split was read from {sources['clean']}" in notes(out)


def test_confirm_writes_nothing_for_trials_that_could_not_train(out, monkeypatch):
    def failing(architecture):
        raise InvalidSettings([("model", "has no gradient")])

    before = files_of(out)
    with pytest.raises(InputError, match=r"cpus_per_trial"):
        confirm_on(MadeUp(), out, 3, ["resources.cpus_per_trial=64"])
    monkeypatch.setattr(Architecture, "dry_run", failing)
    with pytest.raises(InputError, match=r"cannot be trained again: .*has no gradient"):
        confirm_on(MadeUp(), out, 3)
    assert files_of(out) == before


def test_confirm_fails_as_run_does_when_nothing_compares(images, tmp_path):
    def broken(record, resources):
        return ends(record, "crashed", "boom") if record.arm == "baseline" else by_size(record, resources)

    pretend_run(study(images, ablation={"seeds": 1}, **ARMS), tmp_path)
    with pytest.raises(RunFailed, match=r"no comparison was possible(.|\n)*boom.*ablate confirm again"):
        confirm_on(MadeUp(broken), tmp_path, 2)


@pytest.mark.parametrize("harm", [zeroed, torn, deleted, swapped])
def test_lost_files_are_never_used_and_are_made_again(harm, sources, original, out, tmp_path):
    for name in ("weights/00001", "predictions/00002", "predictions/00005"):
        harm(out / f"{name}.safetensors")
    with pytest.raises(InputError, match=r"00001.safetensors is (damaged|missing). Run the study again"):
        export_run(out, tmp_path / "model", 1, {}, onnx=False)
    with pytest.raises(InputError, match="`ablate run` makes them again"):
        ablate.load_run(out).predictions(2)
    # With fewer seeds than it has: the others count all the same.
    assert confirmed(ablation(sources["clean"], seeds=1), out, seeds=1).equals(table(original))
    assert without_timings(out) == without_timings(original)
    assert [r.trial for r, was in zip(records(out), records(original), strict=True) if r != was] == [1, 2, 5]
    export_run(out, tmp_path / "model", 1, {}, onnx=False)


def test_zeroed_labels_give_no_interval_until_they_are_written_again(sources, original, out):
    for file in out.glob("predictions/labels-*"):
        zeroed(file)
    assert table(out).covers[1] == "seeds"
    assert run_on(InlineExecutor(), ablation(sources["clean"]), out).records == records(original)
    assert table(out).equals(table(original))


def test_a_search_finishes_a_trial_that_it_makes_again_even_if_interrupted(images, tmp_path):
    space = {"model.embed_dim": {"choice": [8, 12, 16, 20]}}
    content = study(images, train={"epochs": 10}, space=space, search={"trials": 4, "early_stopping": True})
    complete = [record.trial for record in pretend_run(content, tmp_path).records if record.status == "complete"]
    before = without_timings(tmp_path)
    shutil.rmtree(tmp_path / "weights")

    def halting(record, resources):
        raise RunFailed("halted")

    with pytest.raises(RunFailed, match="halted"):
        pretend_run(content, tmp_path, halting)
    pretend_run(content, tmp_path)
    assert without_timings(tmp_path) == before
    assert sorted(int(file.stem) for file in tmp_path.glob("weights/*")) == complete


@pytest.mark.parametrize("harm", [zeroed, torn, deleted])
def test_a_lost_manifest_costs_nothing(harm, sources, original, out):
    harm(out / "run.json")
    assert table(out).equals(table(original))
    assert confirm_on(InlineExecutor(), out, 2).records == records(original)
    (out / "run.copy.json").unlink()
    assert table(out).equals(table(original))


def released(tmp_path, version, name):
    return shutil.copytree(ROOT / "tests" / "fixtures" / f"format-{version}" / name, tmp_path / name)


def test_a_released_runs_torn_manifest_is_rebuilt_but_only_for_its_own_data(images, tmp_path):
    folder = released(tmp_path, 2, "ablation")
    before, shown = records(folder), table(folder)
    torn(folder / "run.json")
    with pytest.raises(InputError, match=r"is damaged. Run the study again"):
        ablate.load_run(folder)
    file = folder / "study.yaml"
    with pytest.raises(InputError, match="trained on this study's data"):
        run_on(InlineExecutor(), file, folder, overrides=[f"data.source={images}", "data.fraction=0.5"])
    assert run_on(InlineExecutor(), file, folder, overrides=[f"data.source={images}"]).records == before
    assert table(folder).equals(shown)
    assert RunFolder(folder).manifest().study["data"]["duplicates"] == "exact"  # as it began


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_run_has_no_digests_and_its_zeroed_files_are_still_found(version, images, tmp_path):
    folder = released(tmp_path, version, "run")
    before, shown = records(folder), table(folder)
    zeroed(folder / "weights" / "00000.safetensors")
    with pytest.raises(InputError, match=r"00000.safetensors is damaged"):
        export_run(folder, tmp_path / "model", 0, {}, onnx=False)
    if version == 2:
        zeroed(folder / "predictions" / "00001.safetensors")
        for labels in folder.glob("predictions/labels-*"):  # which must not make the other trials' look wrong
            zeroed(labels)
    after = run_on(InlineExecutor(), folder / "study.yaml", folder, overrides=[f"data.source={images}"]).records
    assert [new.trial for new, old in zip(after, before, strict=True) if new != old] == list(range(version))
    assert table(folder).test_mean[0] == shown.test_mean[0]
    export_run(folder, tmp_path / "model", 0, {}, onnx=False)
