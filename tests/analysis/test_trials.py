import csv
import io
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.analysis.costs import FLOPS, costs
from ablate.analysis.frames import front_frame, trials_csv, trials_frame
from ablate.analysis.front import choices, front_by, front_progress
from ablate.analysis.results import results_of
from ablate.formatting import percent, quantity
from ablate.store.folder import Snapshot
from tests import fake_runs as fake

COLUMNS = ["trial", "status", "accuracy", "score", "flops", "params", "seed", "epochs", "seconds", "pareto"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6), st.sampled_from(["complete", "stopped", "failed"]))))
def test_the_front_is_what_a_naive_loop_finds(points):
    records = [fake.record(i, score / 10, flops=flops, status=s) for i, (flops, score, s) in enumerate(points)]
    complete = [r for r in records if r.status == "complete"]
    expected = [
        r.trial
        for r in sorted(complete, key=lambda r: r.flops)
        if not any(
            o.flops <= r.flops and o.accuracy >= r.accuracy and (o.flops, o.accuracy) != (r.flops, r.accuracy)
            for o in complete
        )
    ]
    snapshot = Snapshot(fake.manifest(), records)
    assert front_frame(snapshot).trial.tolist() == expected
    assert [model.id for _, model in front_by(FLOPS, results_of(snapshot))] == expected


def test_only_main_trials_count():
    records = [fake.record(0, 0.5), fake.record(1, 0.9, phase="tune"), fake.record(2, 0.9, phase="confirm")]
    frame = trials_frame(Snapshot(fake.manifest(), records))
    assert list(frame.columns) == [*COLUMNS, *fake.SPACE, "reason"]
    assert frame[["trial", "epochs", "pareto"]].values.tolist() == [[0, 4, True]]


def test_a_factor_added_later_is_filled_in():
    frame = trials_frame(Snapshot(fake.manifest(factors=["model.depths", "train.lr"]), [fake.record(0)]))
    assert (frame["model.depths"][0], frame["train.lr"][0]) == ((2, 2), 0.005)


def test_an_ablations_front_is_of_means_and_not_of_survivors():
    snapshot = fake.ablation(
        {
            "base": ({"model.embed_dim": 16}, [0.80, 0.80]),
            "lucky": ({"model.embed_dim": 24}, [0.90, 0.60]),
            "fragile": ({"model.embed_dim": 32}, [0.95, None]),
            "good": ({"model.embed_dim": 48}, [0.79, 0.85]),
        }
    )
    assert front_frame(snapshot).arm.tolist() == ["base", "base", "good", "good"]
    assert [model.name for _, model in front_by(FLOPS, results_of(snapshot))] == ["base", "good"]


def test_the_csv_reads_back_as_the_frame():
    snapshot = fake.search()
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(trials_csv(snapshot)))[COLUMNS], trials_frame(snapshot)[COLUMNS]
    )


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "-x", "@a", "\t=1", "\r=1", "x\r=1"])
def test_formulas_stay_text_and_numbers_stay_numbers(text):
    record = fake.record(0, factors={"model.x": -1.5}, status="failed", reason=text)
    (row,) = csv.DictReader(io.StringIO(trials_csv(Snapshot(fake.manifest(factors=["model.x"]), [record])), newline=""))
    assert row["reason"][0] in "'x"
    assert row["model.x"] == "-1.5"


def test_the_front_follows_one_latency_measurement_at_a_time():
    records = [fake.record(i, 0.7 + i / 100, {"model.embed_dim": 8 << i}) for i in range(3)]
    snapshot = fake.timed(Snapshot(fake.manifest(), records), lambda r: 1 + r.trial)
    fake.timed(snapshot, lambda r: {0: 9, 1: 5}.get(r.trial), batch_size=64)
    fronts = {c.name: [m.id for _, m in front_by(c, results_of(snapshot))] for c in costs(snapshot)[2:]}
    assert fronts == {
        "Latency, batch 64 on Test CPU, 1 thread, in PyTorch": [1],
        "Latency, batch 1 on Test CPU, 1 thread, in PyTorch": [0, 1, 2],
    }


def test_a_lucky_dearer_twin_is_never_the_choice():
    records = [fake.record(0, 0.80, {"model.shift": "mask"}), fake.record(1, 0.81, {"model.shift": "pad"})]
    assert [model.id for _, model in choices(FLOPS, results_of(Snapshot(fake.manifest(), records)))] == [0]


def test_progress_counts_wasted_compute_and_ends_at_one():
    records = [fake.record(0, 0.6, flops=10), fake.record(1, 0.5, flops=100), fake.record(2, 0.9, flops=10)]
    # The corner is at accuracy 0.46, and both fronts have the same width.
    assert front_progress(Snapshot(fake.manifest(), records)) == [(20, pytest.approx(0.14 / 0.44), 0), (60, 1, 2)]


def test_formatting():
    numbers = [4_490_000_000, 28_288_354, 999_900, 1000, 512, 0]
    assert list(map(quantity, numbers)) == ["4.49 G", "28.3 M", "1.00 M", "1.00 k", "512", "0"]
    assert [percent(0.8432), percent(None), percent(float("nan"))] == ["84.3%", "–", "–"]


def test_imports_stay_light():
    code = """
import sys, ablate.analysis.frames
assert not {"scipy.stats", "plotly"} & set(sys.modules)
import ablate.report.server.dashboard, ablate.report.notebook
assert not {"torch", "ray", "optuna"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
