import io

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from ablate.analysis.costs import cost_named
from ablate.report.tables.formats import table_csv, table_markdown
from ablate.report.tables.result import result_table
from ablate.report.tables.table import with_columns
from ablate.store.folder import Snapshot
from tests import fake_runs as fake

NAMES = [*fake.HOSTILE, "[link](http://x) `code` _a_ **b** ~~c~~ \\", "*star", 'e\u0301 "q" --x µ Ω Ł ǘ \x1b[31m\nb']


def hostile_ablation():
    arms = {name: ({"model.embed_dim": 8 + i}, [0.8, 0.81 + i / 100, None]) for i, name in enumerate(NAMES)}
    return fake.ablation(arms, name=" ".join(NAMES))


def test_confirmation_stands_beside_the_search_and_changes_no_order():
    cheap, dear = (fake.record(i, 0.8 + i / 10, {"model.embed_dim": 16 << i}) for i in range(2))
    snapshot = Snapshot(fake.manifest(), [cheap, dear])
    fake.confirmed(snapshot, cheap, [0.78, 0.79, 0.80], [0.95, 0.96, 0.99])
    fake.confirmed(snapshot, dear, [0.5, 0.6], [0.1, 0.2])
    table = result_table(snapshot)
    assert dict(zip(table.headings, table.rows[0], strict=True))["Fresh validation"] == "79.00% [76.52, 81.48]"
    frame = pd.read_csv(io.StringIO(table_csv(table)))
    assert frame[["trial", "accuracy", "flops"]].values.tolist() == [[0, 0.8, cheap.flops], [1, 0.9, dear.flops]]
    interval = stats.ttest_1samp([0.95, 0.96, 0.99], 0).confidence_interval()
    assert (frame.test_low[0], frame.test_high[0]) == pytest.approx((interval.low, 1)) and interval.high > 1


def test_twins_on_the_front_get_a_note():
    records = [fake.record(0, 0.80, {"model.shift": "mask"}), fake.record(1, 0.81, {"model.shift": "pad"})]
    notes = " ".join(result_table(Snapshot(fake.manifest(), records)).notes)
    assert "trial 0 and trial 1 compute the same function" in notes
    assert "multiply-accumulates" in notes


def test_the_ablation_table_shows_controls_divergence_and_what_is_missing():
    arms = {"a": ({"train.lr": 1}, [0.8, 0.81, None]), "b": ({"train.lr": 2}, [])}
    snapshot = fake.ablation(arms, match="flops")
    controls = {"mismatch": -0.031, "resized": {"model.embed_dim": 20}, "tuned_lr": 0.002}
    snapshot.manifest.arms[1] = snapshot.manifest.arms[1].model_copy(update=controls)
    table = result_table(snapshot)
    a, b = (dict(zip(table.headings, row, strict=True)) for row in table.rows)
    assert (a["Accuracy"], a["Seeds"]) == ("80.50% ± 0.71", "2 + 1 diverged")
    assert (b["Accuracy"], b["Mismatch"], b["Tuned lr"]) == ("–", "−3.1%", "0.002")
    assert {
        "b: resized to model.embed_dim = 20.",
        "The study is not finished: 3 trials to go. A verdict waits for all its seeds.",
    } <= set(table.notes)


def test_damaged_files_are_named(tmp_path):
    folder = fake.write(tmp_path, fake.search(3))
    folder.record_file(1).write_text("{")
    assert "Left out: 1 damaged file (trials/00001.json)." in result_table(folder.read()).notes
    for trial in range(2, 8):
        folder.record_file(trial).write_text("{")
    assert "trials/00005.json and 2 more)." in " ".join(result_table(folder.read()).notes)


def test_markdown_keeps_names_as_text():
    table = result_table(hostile_ablation())
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(table_markdown(table))
    cells = [tokens[at + 1].children for at, token in enumerate(tokens) if token.type == "td_open"]
    assert {child.type for children in cells for child in children} == {"text"}
    assert ["".join(child.content for child in children) for children in cells] == [c for r in table.rows for c in r]


def test_csv_keeps_names_as_text_and_gaps_as_numbers():
    frame = pd.read_csv(io.StringIO(table_csv(result_table(hostile_ablation()))))
    assert frame.arm[2] == "'=SUM(A1:A9)"
    assert frame.low.dtype == float
    assert frame.low.min() < 0


@pytest.mark.parametrize("kept", ["Accuracy", "Difference", "Verdict", "Test", "Test verdict", "latency"])
def test_a_dropped_column_takes_its_notes_along(kept):
    scores = {"a": [0.80, 0.81], "b": [0.90, 0.91]}
    snapshot = fake.ablation({name: ({"model.embed_dim": ord(name)}, each) for name, each in scores.items()})
    snapshot = fake.timed(fake.confirmed_arms(snapshot, scores), lambda record: 2, runtime="onnx")
    table = result_table(snapshot, cost_named(snapshot, "latency"))
    starts = {
        "Accuracy": "Accuracy is",
        "Difference": "Difference is",
        "Verdict": "Verdicts are",
        "Test": "Fresh validation and Test are",
        "Test verdict": "Test verdicts are",
        "latency": "Latency is",
        "FLOPs": "FLOPs are",
    }
    notes = with_columns(table, ["arm", kept]).notes
    assert [name for name, start in starts.items() if any(note.startswith(start) for note in notes)] == [kept]
    assert "Latency (onnxruntime)" in table.headings and table.values[0]["latency_runtime"] == "onnx"
