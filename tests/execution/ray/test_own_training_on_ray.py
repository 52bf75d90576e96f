import pytest

import ablate
from tests.studies import ROOT, files_of, records, study, without_timings

pytestmark = pytest.mark.xdist_group("ray")  # one Ray at a time
METHODS = ROOT / "tests" / "training" / "methods.py"


@pytest.mark.slow
def test_a_users_whole_recipe_survives_a_kill_with_the_records_of_an_undisturbed_run(
    images, tmp_path, monkeypatch, capsys
):
    train = {"loss": f"{METHODS}:CountingLoss", "optimizer": f"{METHODS}:Fatal", "augment": f"{METHODS}:random_gain"}
    content = study(
        images,
        model={"norm": "batch"},
        train=train | {"ema": 0.9, "batch_size": 100, "epochs": 4},
        ablation={"arms": {"frozen": {"train.freeze": "backbone"}}, "seeds": 2},
        resources={"checkpoint_every": 1e-9, "max_concurrent": 1},
    )
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    monkeypatch.setenv("FUSE", str(fuse := tmp_path / "fuse"))
    steady = ablate.run_study(content, tmp_path / "steady", in_process=True).path
    fuse.touch()
    killed = ablate.run_study(content, tmp_path / "killed").path
    said = capsys.readouterr().err
    assert not fuse.exists() and "starts again" not in said and (tmp_path / "resumed").read_text() == "8"
    assert (
        without_timings(killed) == without_timings(steady) and [r.status for r in records(killed)] == ["complete"] * 4
    )
    assert sorted(files_of(killed / "weights").values()) == sorted(files_of(steady / "weights").values())
