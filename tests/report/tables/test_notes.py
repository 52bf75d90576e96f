"""What a table says beside its figures: of guessing, of few patients, and of how its arms differ."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

import ablate
from ablate.analysis.metrics import all_scores, predictions_from
from ablate.report.page.document import report_html
from ablate.report.tables.formats import table_csv
from ablate.report.tables.result import result_table
from ablate.store.predictions import SplitLabels, encode
from ablate.store.watching import RunState
from tests import fake_runs as fake
from tests.execution.made_up import pretend_run
from tests.studies import TINY, command, study


def scored(path, snapshot, labels, answers, metric="accuracy", groups=None):
    """The run in which each trial gave its `answers`."""
    classes = np.arange(labels.max() + 1)
    found = [predictions_from(labels, np.eye(len(classes))[each]) for each in answers]
    records = [
        r.model_copy(update={"scores": all_scores(labels, p)}) for r, p in zip(snapshot.records, found, strict=True)
    ]
    facts = {"val_counts": np.bincount(labels).tolist(), "classes": list(map(str, classes))}
    data = snapshot.manifest.data.model_copy(update=facts | {"group": None if groups is None else "patient_id"})
    manifest = snapshot.manifest.model_copy(update={"data": data, "metric": metric})
    folder = fake.write(path, replace(snapshot, manifest=manifest, records=records))
    folder.predictions.write_labels(data.fingerprint, SplitLabels(labels, groups))
    for record, each in zip(records, found, strict=True):
        folder.predictions.trial_file(record.trial).write_bytes(encode({"val": each}))
    return result_table(folder.read())


@pytest.mark.parametrize("trials", [1, 16])
@pytest.mark.parametrize(
    ("counts", "wrong", "metric", "beats"),
    [
        *(([70, 1], [], metric, True) for metric in ("accuracy", "balanced_accuracy", "macro_f1", "auc")),
        ([70, 1], [0], "balanced_accuracy", True),
        ([35, 35, 1], [70], "balanced_accuracy", True),
        ([69, 2], [0, 1], "macro_f1", True),
        ([70, 1], [70], "balanced_accuracy", False),
        ([70, 1], range(30), "balanced_accuracy", False),
        ([70, 1], [0], "accuracy", False),
    ],
)
def test_a_rare_image_makes_no_guesser_of_a_good_model(counts, wrong, metric, beats, trials, tmp_path):
    labels = np.repeat(np.arange(len(counts)), counts)
    answers = np.where(np.isin(np.arange(len(labels)), wrong), (labels + 1) % len(counts), labels)
    table = scored(tmp_path, fake.search(trials, mixed=False), labels, [answers] * trials, metric)
    assert {row["beats_guessing"] for row in table.values} == {beats}


def test_guesses_at_a_rare_class_are_still_marked(tmp_path):
    labels, rng = np.repeat([0, 1], [70, 1]), np.random.default_rng(0)
    guesses = [(rng.random(71) < rng.uniform(0.02, 0.5)).astype(int) for _ in range(60)]
    tables = (scored(tmp_path, fake.search(1), labels, [each], "balanced_accuracy") for each in guesses)
    assert sum(table.values[0]["beats_guessing"] for table in tables) <= 3


@pytest.mark.parametrize("each", [20, 2000])
@pytest.mark.parametrize("gap", [0, 0.03])
def test_six_patients_are_told_to_get_more_patients(each, gap, tmp_path):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(6), each)
    labels, quirks = np.arange(6 * each) % 2, np.array([-0.1, -0.06, 0, 0, 0.06, 0.1])[groups]
    rates = [0.8] * 5 + [0.8 + gap + quirks] * 5
    answers = [np.where(rng.random(len(labels)) < rate, labels, 1 - labels) for rate in rates]
    arms = {"a": ({"model.embed_dim": 8}, [0.8] * 5), "b": ({"model.embed_dim": 16}, [0.8] * 5)}
    table = scored(tmp_path, fake.ablation(arms), labels, answers, groups=groups)
    row = table.values[1]
    assert (row["verdict"], row["needs"]) == ("inconclusive", "more validation images")
    assert row["groups_needed"] * each == pytest.approx(row["images_needed"], rel=0.05)
    assert f"b: needs validation images from about {row['groups_needed']:,} groups (patient_id)" in " ".join(
        table.notes
    )


def test_every_format_lists_the_settings_that_follow_from_an_arms_own(images, tmp_path, capsys):
    safetensors.torch.save_file(ablate.build_model(TINY, 16, 1, 10).state_dict(), weights := tmp_path / "w.safetensors")
    content = study(images, ablation={"arms": {"scratch": {}, "tuned": {"model.weights": str(weights)}}, "seeds": 1})
    snapshot = pretend_run(content | {"train": {"epochs": 1}}, tmp_path / "run")
    texts = [command(capsys, "table", tmp_path / "run", "--format", name) for name in ("markdown", "latex")]
    texts += [report_html(RunState(snapshot)), " ".join(result_table(snapshot).notes)]
    for text in (text.replace("\\_", "_").replace("\\allowbreak", "").replace("{}", "") for text in texts):
        for words in ("lr = 0.0003 (not 0.005)", "optimizer = adamw (not scaled_muon)", "decay = 0.05 (not 0.1)"):
            assert words in text
    assert str(tmp_path) not in texts[1] + texts[2]
    frame = pd.read_csv(io.StringIO(table_csv(result_table(snapshot))))
    assert frame.filter(like="train.").to_dict("list") == {
        "train.lr": [0.005, 0.0003],
        "train.head_lr_factor": [1, 20],
        "train.optimizer": ["scaled_muon", "adamw"],
        "train.weight_decay": [0.1, 0.05],
    }


def test_an_arm_whose_name_says_it_all_gets_no_note(images, tmp_path):
    space = {"model.block": {"choice": ["spatial_mlp", "pooling"]}, "train.optimizer": {"choice": ["sgd"]}}
    notes = result_table(pretend_run(study(images, space=space, ablation={"seeds": 1}), tmp_path)).notes
    assert [note for note in notes if "differs" in note] == [
        "optimizer=sgd: also differs from baseline in weight_decay = 0.0001 (not 0.1)."
    ]
