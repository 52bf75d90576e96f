from ablate.report.page.document import write_report
from ablate.report.privacy import without_paths
from ablate.store.folder import Snapshot
from tests import fake_runs as fake


def test_paths_are_left_out_and_still_told_apart():
    paths = ["/home/me/my study/w/best.pt", "/mnt/old run/a/best.pt", "/mnt/old run/b/best.pt", "timm/vit.in1k"]
    snapshot = fake.ablation({f"weights={path}": ({"model.weights": path}, [0.8]) for path in paths})
    manifest = snapshot.manifest.model_copy(update={"study_folder": "/home/me/my study"})
    clean = without_paths(Snapshot(manifest, snapshot.records))
    short = ["w/best.pt", "…/a/best.pt", "…/b/best.pt", "timm/vit.in1k"]
    assert [record.factors["model.weights"] for record in clean.records] == short
    assert [arm.name for arm in clean.manifest.arms] == [f"weights={path}" for path in short]


def test_the_digest_of_a_teacher_names_no_folder():
    teacher = "/home/me/my models/teacher/"
    snapshot = fake.ablation({"taught": ({"train.teacher": teacher}, [0.8])})
    manifest = snapshot.manifest.model_copy(update={"weights": {teacher: "digest"}})
    assert without_paths(Snapshot(manifest, snapshot.records)).manifest.weights == {"…/teacher": "digest"}


def test_a_report_that_is_saved_in_mid_run_shows_no_folder_in_a_trials_name(tmp_path):
    path = "/home/annabel/best.pt"
    snapshot = fake.ablation({"base": ({}, [0.8]), f"weights={path}": ({"model.weights": path}, [0.8])})
    training = {"status": "running", "scores": {}, "name": "001-weights=_home_annabel_best.pt-seed0"}
    snapshot.records[1] = snapshot.records[1].model_copy(update=training)
    fake.beat(folder := fake.write(tmp_path, snapshot), training=(1,))
    page = write_report(folder).read_text()
    assert "<button>Trial 1</button>" in page and "annabel" not in page
