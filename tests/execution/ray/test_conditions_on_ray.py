import numpy as np
import pytest

import ablate
from tests.studies import command, records, start, study, write_study


@pytest.mark.slow
def test_one_file_compares_three_arms_at_three_sizes_on_two_data_sets_and_two_fractions(images, tmp_path, capsys):
    out, data = tmp_path / "run", np.load(images)
    np.savez(tmp_path / "half.npz", **{name: data[name][data[f"{name.split('_')[0]}_labels"] < 5] for name in data})
    levels = {"model.embed_dim": [4, 8, 12], "data.source": [str(images), "half.npz"], "data.fraction": [0.5, 1]}
    arms = {"mlp": {}, "pooling": {"model.block": "pooling"}, "none": {"model.block": "identity"}}
    content = study(
        images,
        train={"epochs": 1, "batch_size": 100},
        space={key: {"choice": values} for key, values in levels.items()},
        ablation={"arms": arms, "seeds": 1},
    )
    driver = start(write_study(tmp_path / "s.yaml", content), "--out", out, log=tmp_path / "log")
    printed = driver.communicate()[0]
    assert driver.returncode == 0, (tmp_path / "log").read_text()
    table = ablate.load_run(out).table
    assert len(table) == len(records(out)) == 36 and (table["verdict"] == "baseline").sum() == 12
    assert table.query("variant != 'mlp'")["pooled_difference"].notna().all() and "half.npz" in printed
    command(capsys, "figure", out, "--kind", "scaling", "--out", tmp_path / "scaling.pdf")
    assert (tmp_path / "scaling.pdf").read_bytes().startswith(b"%PDF")
