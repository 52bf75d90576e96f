"""Conditions, other baselines, folds and further test sets in a table."""

import io
import math

import numpy as np
import pandas as pd
import pytest

from ablate.analysis.costs import FLOPS
from ablate.commands.table import table_text
from ablate.errors import InputError
from ablate.report.page.cards import cards
from ablate.report.page.document import write_report
from ablate.report.page.panels import trials_table
from ablate.report.tables.result import result_table
from ablate.store.predictions import SplitLabels
from tests import fake_runs as fake

ARMS = {"attention": {"model.block": "attention"}, "mlp": {}, "new": {"model.shift": "none"}}
MEANS = {"attention": 0.70, "mlp": 0.72, "new": 0.76}
SPACE = {"model.embed_dim": [16, 32], "data.source": ["cifar10", "/home/ann/secret/photos"]}


def study():
    return fake.crossed(
        ARMS, SPACE, fake.around(lambda name, width, source: MEANS[name] + width / 500 + len(source) / 400)
    )


def text(path, format, **options):
    return table_text(path, format, **dict.fromkeys(["cost", "columns", "caption", "label", "width"]) | options)


def test_one_table_has_every_condition_and_then_the_summaries(tmp_path):
    table = result_table(study())
    assert table.headings[:3] == ["Arm", "embed_dim", "source"]
    assert table.rows[5][:3] == ["new", "16", "photos"]
    summaries = [[row[at] for at in (0, 1, 2, table.headings.index("Verdict"))] for row in table.rows[12:]]
    assert summaries[:2] == [["mlp", "all", "all", "better"], ["mlp", "16 → 32", "all", "no clear trend"]]
    assert len(summaries) == 4 and "mlp: differs from attention in block = spatial_mlp (not attention)." in table.notes
    frame = pd.read_csv(io.StringIO(text(fake.write(tmp_path, study()).path, "csv")))
    assert len(frame) == 12 and frame["model.embed_dim"].tolist() == [16] * 6 + [32] * 6
    assert frame.pooled_difference[frame.variant == "new"].tolist() == pytest.approx([0.06] * 4)
    assert set(frame.trend_embed_dim_verdict.dropna()) == {"no clear trend"}


def test_no_folder_leaves_the_machine_and_each_block_of_latex_names_its_rows(tmp_path):
    folder = fake.write(tmp_path, study())
    latex = text(folder.path, "latex", width="column")
    assert latex.count("Arm & embed\\_dim & source") == latex.count("\\toprule") > 1
    for output in (latex, text(folder.path, "markdown"), write_report(folder).read_text()):
        assert "photos" in output and "/ann" not in output and "secret/" not in output


def test_a_cards_study_file_has_its_own_data_set_and_its_folds(tmp_path):
    files = [card["yaml"] for card in cards(study()).values()]
    assert "source: cifar10" in files[0] and 'source: "/home/ann/secret/photos"' in files[3]
    snapshot = fake.in_folds(fake.ablation({"base": ({}, [0.8, 0.7]), "new": (ARMS["new"], [0.8, 0.7])}), 3)
    assert "folds: 3" in cards(snapshot)[6]["yaml"]
    table = trials_table(snapshot, alive=False, cost=FLOPS)
    assert [(row["Seed"], row["Fold"]) for row in table.values[:4]] == [(0, 0), (0, 1), (0, 2), (1, 0)]
    assert table.models == [0] * 6 + [6] * 6
    notes = " ".join(result_table(snapshot).notes)
    assert "the mean of 3" in notes and "not shown" not in notes


def test_another_baseline_is_corrected_for_all_pairs():
    values = {"attention": [0.68, 0.69, 0.685], "mlp": [0.72, 0.73, 0.722], "new": [0.76, 0.77, 0.769]}
    snapshot = fake.ablation({name: (ARMS[name], values[name]) for name in ARMS})
    frame = pd.DataFrame(result_table(snapshot, baseline="mlp").values).set_index("arm")
    assert frame.verdict.to_dict() == {"mlp": "baseline", "attention": "worse", "new": "better"}
    assert frame.p_holm.min() == pytest.approx(3 * frame.p.min())
    assert result_table(snapshot, baseline="attention").rows == result_table(snapshot).rows


def test_another_baseline_holds_within_each_condition_and_on_test():
    snapshot = study()
    fake.confirmed_arms(
        snapshot, {a.name: [MEANS[a.variant] - 0.1 + n / 1000 for n in range(3)] for a in snapshot.manifest.arms}
    )
    table = result_table(snapshot, baseline="mlp")
    frame = pd.DataFrame(table.values)
    assert frame.variant.tolist() == ["mlp", "attention", "new"] * 4
    for column in ("difference", "test_difference"):
        assert frame[column].tolist() == pytest.approx([0, -0.02, 0.04] * 4)
    assert frame.test_pooled_verdict[1:3].tolist() == ["worse", "better"]
    assert "corrected for the 18 comparisons" in " ".join(table.notes)  # 3 pairs, in 4 conditions, a mean and a trend


def test_a_baseline_must_be_an_arm_of_an_ablation(tmp_path):
    with pytest.raises(InputError, match=r"no such arm.*attention"):
        text(fake.write(tmp_path / "a", study()).path, "markdown", baseline="atention")
    with pytest.raises(InputError, match="is a search"):
        text(fake.write(tmp_path / "b", fake.few_models()).path, "markdown", baseline="mlp")


def shifted(tmp_path, snapshot, digests):
    """On `noisy`, every model loses the same 20 of 400 images, and the last model many more."""
    labels = {name: SplitLabels(np.zeros(400, int), None, np.arange(400)) for name in ("f" * 16, "clean")}
    labels["shifted"] = SplitLabels(np.zeros(400, int), None, digests)
    last = snapshot.records[-1].key

    def logits(record, fingerprint):
        right = np.arange(400) < 220 + 30 * (record.seed % 3) + 20 * (record.key == last)
        if fingerprint == "shifted":
            right[: 200 if record.key == last else 20] = False
        return np.eye(2)[1 - right]

    return fake.with_predictions(snapshot, tmp_path, labels, logits)


def test_a_further_test_set_has_the_columns_of_the_test_split_and_a_paired_drop(tmp_path):
    snapshot = fake.ablation({name: (ARMS[name], [0.8] * 3) for name in ("attention", "mlp")})
    snapshot = fake.changed(snapshot, test_fingerprint="clean", other_tests={"noisy": "shifted"})
    fake.confirmed_arms(snapshot, dict.fromkeys(["attention", "mlp"], (0.8,) * 3))
    paired, unrelated = (
        result_table(shifted(tmp_path / str(start), snapshot, np.arange(400) + start)).values for start in (0, 400)
    )
    assert {name.replace("test_", "noisy_") for name in paired[0] if name.startswith("test_")} <= paired[0].keys()
    base = paired[0]
    assert (base["noisy_mean"], base["noisy_drop"]) == pytest.approx((base["test_mean"] - 0.05, 0.05))
    error = math.sqrt(0.05 * 0.95 / 400)  # the seeds' wide spread cancels, as do the images that both sets agree on
    assert base["noisy_drop_high"] - 0.05 == pytest.approx(2 * error, rel=0.1)
    assert unrelated[0]["noisy_drop_low"] < 0 < base["noisy_drop_low"]
    assert (paired[1]["test_verdict"], paired[1]["noisy_verdict"]) == ("inconclusive", "worse")


def test_a_search_shows_further_test_sets_and_is_ordered_by_none(tmp_path):
    snapshot = fake.few_models(test_fingerprint="clean", other_tests={"noisy": "shifted"})
    del snapshot.records[2:]
    for record in snapshot.records[:2]:
        fake.confirmed(snapshot, record, [0.8] * 3, [0.8] * 3)
    snapshot = shifted(tmp_path, snapshot, np.arange(400))
    snapshot.records[1] = snapshot.records[1].model_copy(update={"scores": {"accuracy": 0.9}})
    rows = result_table(snapshot).values
    assert [row["trial"] for row in rows] == [0, 1]
    assert [row["noisy_drop"] for row in rows] == pytest.approx([0.05, 0.5])
