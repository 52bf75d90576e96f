"""From trials to what a table says: metrics, predictions, `auto` settings and faults."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import ablate
from ablate.analysis.metrics import all_scores
from ablate.errors import InputError, RunFailed
from ablate.execution.executor import Event
from ablate.report.tables.result import result_table
from ablate.store.folder import RunFolder
from ablate.store.predictions import Predictions, encode
from ablate.store.records import Epoch
from tests.execution.made_up import MadeUp, by_size, ends, halting_in, learning, pretend_run, run_on
from tests.studies import ROOT, command, study, without_timings, write_study

TROUBLES = str(ROOT / "tests" / "execution" / "troubles.py")


def notes_of(out):
    return "\n".join(result_table(RunFolder(out).read()).notes)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Five look-alike classes of real images, at 50 to 1 in training."""
    from ablate.data.loading import open_dataset
    from ablate.study.data import DataSpec

    dataset, arrays = open_dataset(DataSpec(image_size=16)), {}
    for name, split, counts in (
        ("train", dataset.train, (900, 200, 60, 30, 18)),
        ("val", dataset.val, (190, 50, 30, 20, 20)),
    ):
        rows = np.concatenate(
            [np.flatnonzero(split.labels == c)[:n] for c, n in zip((6, 0, 3, 2, 4), counts, strict=True)]
        )
        arrays |= {f"{name}_images": split.images[rows, 0], f"{name}_labels": split.labels[rows]}
    np.savez(path := tmp_path_factory.mktemp("uneven") / "uneven.npz", **arrays)
    return path


def test_uneven_classes_are_scored_and_trained_by_class(uneven, tmp_path, capsys):
    arms = {"weighed": {}, "plain": {"train.class_weights": "none"}}
    run = ablate.run_study(study(uneven, ablation={"arms": arms, "seeds": 2}), tmp_path, in_process=True)
    assert "The metric is balanced accuracy, as the largest class has 50 times" in capsys.readouterr().err
    weighed, plain = (run.trials[run.trials.arm == arm] for arm in arms)
    assert weighed.score.min() > plain.score.max() and run.table["mean"][0] == pytest.approx(weighed.score.mean())
    assert set(run.front.arm) == {"weighed"} and list(run.table.covers[1:]) == ["seeds and images"]
    for record in run.snapshot.records:
        seen = run.predictions(record.trial)
        assert record.accuracy == metrics.accuracy_score(seen.label, seen.predicted) == seen.correct.mean()
        assert record.scores["balanced_accuracy"] == pytest.approx(
            metrics.balanced_accuracy_score(seen.label, seen.predicted)
        )
    assert (
        "Guessing scores 20.00%." in notes_of(tmp_path)
        and "Recall and confusion" in (tmp_path / "report.html").read_text()
    )
    for file in (tmp_path / "predictions").iterdir():
        file.write_bytes(b"damaged")
    assert "covers seeds alone" in notes_of(tmp_path)
    with pytest.raises(InputError, match="has no predictions"):
        ablate.load_run(tmp_path).predictions(0)


@pytest.mark.parametrize("metric", ["auto", "top-1", "macro-F1", "AUC"])
def test_a_model_of_noise_is_marked_as_no_better_than_guessing(metric, tmp_path, capsys):
    rng = np.random.default_rng(0)
    labels = (np.arange(400) % 20 == 0).astype(int)
    np.savez(
        tmp_path / "noise.npz", train_images=rng.integers(256, size=(400, 16, 16), dtype=np.uint8), train_labels=labels
    )
    file = write_study(tmp_path / "s.yaml", study(tmp_path / "noise.npz", metric=metric))
    shown = command(capsys, "run", file, "--in-process", "--out", tmp_path / "run")
    assert "%†" in shown and f"Guessing scores {95 if metric == 'top-1' else 50}.00%. † No better" in shown
    assert ("never predicts the class 1." in shown) or metric != "top-1"


def test_the_metric_decides_the_front_and_can_change_without_training(images, tmp_path):
    def behaviour(record, resources):
        wide = record.model["embed_dim"] > 8
        scores = {"accuracy": 0.8 + wide / 10, "macro_f1": 0.8 - wide / 10}
        return [Event(record.trial, "complete", [Epoch(epoch=2, loss=1, seconds=1, scores=scores)])]

    content = study(images, space={"model.embed_dim": {"choice": [8, 16]}})
    first = pretend_run(content, tmp_path, behaviour).records
    assert len(ablate.load_run(tmp_path).front) == 2
    assert pretend_run(content | {"metric": "macro_f1"}, tmp_path).records == first
    run = ablate.load_run(tmp_path)
    assert run.front[["model.embed_dim", "score"]].values.tolist() == [[8, 0.8]]
    assert sorted(trial.values[0] for trial in run.optuna_study.trials) == pytest.approx([0.7, 0.8])


def test_a_metric_that_needs_other_training_is_refused(uneven, tmp_path):
    pretend_run(study(uneven), tmp_path)
    with pytest.raises(InputError, match=r"metric: was balanced_accuracy; .*class_weights: balanced"):
        pretend_run(study(uneven, metric="accuracy"), tmp_path)


def troubled(images, **arms):
    changes = {name: {"model.options.trouble": trouble} for name, trouble in list(arms.items())[1:]}
    model = {"block": "troubled", "options": {"trouble": next(iter(arms.values()))}}
    ablation = {"arms": {next(iter(arms)): {}} | changes, "seeds": 2}
    return study(
        images, plugins=[TROUBLES], model=model, train={"epochs": 1}, ablation=ablation, resources={"retries": 0}
    )


@pytest.mark.parametrize(
    ("trouble", "told"),
    [
        ("raise", "failed on 2 of 2 seeds (ValueError: this mixer is broken (troubles.py"),
        ("nan", "diverged on 2 of 2 seeds (the training loss was nan in epoch 1)"),
    ],
)
def test_a_baseline_that_really_fails_or_diverges_takes_the_blame(images, trouble, told, tmp_path, capsys):
    file = write_study(tmp_path / "s.yaml", troubled(images, base=trouble, healthy="none"))
    message = command(capsys, "run", file, "--in-process", "--out", tmp_path / "run", status=1)
    assert "no comparison was possible" in message
    for text in (message, notes_of(tmp_path / "run"), (tmp_path / "run" / "report.html").read_text()):
        assert f"base: {told}" in text
        assert ("--retry-failed" in text) == (trouble == "raise")
    table = ablate.load_run(tmp_path / "run").table
    assert table.note[1] == f"base {told.partition(' (')[0]}" and table.n.tolist() == [0, 2]


BLOCKS = {"model.block": {"choice": ["spatial_mlp", "attention", "pooling"]}}


def test_an_arm_with_failed_seeds_is_off_the_front_until_they_have_run(images, tmp_path, capsys):
    def behaviour(record, resources):
        lucky = record.model["block"] == "attention"
        return (
            ends(record, "crashed", "boom")
            if lucky and record.seed
            else learning(record, 0.7 + lucky / 5 + record.seed / 999)
        )

    content = study(images, space=BLOCKS, ablation={"seeds": 5})
    pretend_run(content, tmp_path, behaviour)
    run = ablate.load_run(tmp_path)
    assert "block=attention" not in set(run.front.arm)
    assert run.table.loc[1, ["n", "failed", "verdict"]].tolist() == [1, 4, "no verdict"]
    assert "block=attention: failed on 4 of 5 seeds (boom); run again with --retry-failed." in notes_of(tmp_path)
    assert "1 + 4 failed" in command(capsys, "table", tmp_path)
    pretend_run(content, tmp_path, lambda r, _: learning(r, 0.9 + r.seed / 999), retry_failed=True)
    assert ablate.load_run(tmp_path).table.verdict[1] == "better"


def test_there_is_no_verdict_until_all_seeds_are_in(images, tmp_path):
    def behaviour(record, resources):
        return learning(record, 0.5 + record.flops / 1e5 + record.seed / 9999)

    with pytest.raises(RunFailed):
        pretend_run(study(images, space=BLOCKS, ablation={"seeds": 5}), tmp_path, halting_in(12, behaviour), at_once=1)
    table = ablate.load_run(tmp_path).table
    assert table.n.tolist() == [4] * 3 and set(table.verdict[1:]) == {"no verdict"} and table.low.isna().all()


def test_an_arm_that_equals_the_baseline_leaves_it_its_name(images, tmp_path):
    arms = {"ours": {}, "again": {"model.block": "spatial_mlp"}, "other": {"model.block": "pooling"}}
    pretend_run(study(images, ablation={"arms": arms, "seeds": 2}), tmp_path)
    table = ablate.load_run(tmp_path).table
    assert table[["arm", "verdict"]].values.tolist()[:2] == [["ours", "baseline"], ["again", "cost only"]]


class Answering(MadeUp):
    """Each block is right on its own share of the images, give or take its seed."""

    def __init__(self, shares, halt=None):
        super().__init__(halting_in(halt, self.train))
        self.shares = shares

    def started(self, context, *rest):
        self.labels = context.data[None].dataset.val.labels
        return super().started(context, *rest)

    def answers(self, record):
        luck = np.random.default_rng([record.seed, record.flops]).normal(0, 0.03)
        right = np.random.default_rng(0).random(len(self.labels)) < self.shares[record.model["block"]] + luck
        return Predictions(np.where(right, self.labels, (self.labels + 1) % 10), right * 1.0, right * 1.0)

    def predictions(self, record):
        return encode({"val": self.answers(record)})

    def train(self, record, resources):
        return learning(record, all_scores(self.labels, self.answers(record))["accuracy"])


def test_auto_adds_seeds_only_where_a_question_is_open_however_it_is_interrupted(tmp_path):
    content = study("fashion_mnist_sample", data={"fraction": 0.01}, space=BLOCKS, ablation={"seeds": "auto"})
    shares = {"spatial_mlp": 0.8, "attention": 0.84, "pooling": 0.3}
    run_on(Answering(shares), content, tmp_path / "whole")
    table = ablate.load_run(tmp_path / "whole").table
    assert table.verdict.tolist() == ["baseline", "better", "worse"]
    assert table.n[0] == table.n[1] > 5 >= table.n[2]
    for halt in (7, 14):
        with pytest.raises(RunFailed, match="halted"):
            run_on(Answering(shares, halt), content, tmp_path / "resumed")
    for name in ("resumed", "whole"):
        run_on(Answering(shares), content, tmp_path / name)
    assert without_timings(tmp_path / "resumed") == without_timings(tmp_path / "whole")
    pd.testing.assert_frame_equal(ablate.load_run(tmp_path / "resumed").table, table)


def test_auto_goes_on_after_a_seed_of_the_baseline_has_diverged(tmp_path):
    class Unlucky(Answering):
        def train(self, record, resources):
            return (
                ends(record, "diverged")
                if (record.arm, record.seed) == ("baseline", 1)
                else super().train(record, resources)
            )

    content = study("fashion_mnist_sample", data={"fraction": 0.01}, space=BLOCKS, ablation={"seeds": "auto"})
    run_on(Unlucky({"spatial_mlp": 0.7, "attention": 0.8, "pooling": 0.3}), content, tmp_path)
    table = ablate.load_run(tmp_path).table
    assert table.verdict.tolist() == ["baseline", "better", "inconclusive"] and table.n[2] == 3


def test_a_searchs_table_tells_of_its_failed_trials(images, tmp_path):
    pretend_run(
        study(images, space=BLOCKS), tmp_path, lambda r, _: ends(r, "crashed", "boom") if r.trial else by_size(r, _)
    )
    assert "2 trials failed (boom); run again with --retry-failed." in notes_of(tmp_path)


def test_auto_stops_when_only_more_images_could_settle_it(images, tmp_path):
    class Quirky(Answering):
        def answers(self, record):
            right = np.random.default_rng(record.flops).permutation(len(self.labels)) < 80 + record.seed % 2
            return Predictions(np.where(right, self.labels, (self.labels + 1) % 10), right * 1.0, right * 1.0)

    run_on(Quirky({}), study(images, space=BLOCKS, ablation={"seeds": "auto"}), tmp_path)
    table = ablate.load_run(tmp_path).table
    assert table.n.tolist() == [3] * 3 and "more seeds" not in set(table.needs)


BEST_RATES = {"spatial_mlp": 0.01, "attention": 0.16, "pooling": 0.0025}


def peaked(record, resources):
    distance = abs(np.log2(record.train["lr"] / BEST_RATES[record.model["block"]]))
    return (
        ends(record, "diverged", "nan")
        if distance > 1.5 and record.model["block"] == "pooling"
        else learning(record, 0.8 - distance / 50)
    )


def test_auto_tuning_walks_outwards_until_the_best_rate_is_inside(images, tmp_path):
    content = study(images, space=BLOCKS, ablation={"seeds": 1, "tune": "auto"})
    with pytest.raises(RunFailed, match="halted"):
        pretend_run(content, tmp_path / "resumed", halting_in(11, peaked))
    for name in ("resumed", "whole"):
        snapshot = pretend_run(content, tmp_path / name, peaked)
    assert without_timings(tmp_path / "resumed") == without_timings(tmp_path / "whole")
    assert [(arm.tuned_lr, len(arm.rates_tried)) for arm in snapshot.manifest.arms] == [
        (0.01, 3),
        (0.16, 7),
        (0.0025, 5),
    ]
    assert "beyond" not in notes_of(tmp_path / "whole")


def test_auto_tuning_ends_on_a_plateau_and_at_its_limit(images, tmp_path):
    content = study(images, space=BLOCKS, ablation={"seeds": 1, "tune": "auto"})
    assert {len(arm.rates_tried) for arm in pretend_run(content, tmp_path / "flat", by_size).manifest.arms} == {3}
    rising = pretend_run(content, tmp_path / "rising", lambda record, _: learning(record, record.train["lr"] / 3 + 0.3))
    assert {arm.tuned_lr for arm in rising.manifest.arms} == {1.28} and "beyond" in notes_of(tmp_path / "rising")


def test_auto_tuning_walks_down_from_rates_that_learn_nothing(images, tmp_path):
    content = study(images, space=BLOCKS, ablation={"seeds": 1, "tune": "auto"})
    snapshot = pretend_run(
        content, tmp_path, lambda record, _: learning(record, 0.9 if record.train["lr"] < 0.002 else 0.1)
    )
    assert {arm.tuned_lr for arm in snapshot.manifest.arms} == {0.00125}


def test_a_list_that_ends_on_its_edge_is_flagged(images, tmp_path, capsys):
    pretend_run(study(images, space=BLOCKS, ablation={"seeds": 1, "tune": [0.005, 0.01, 0.02]}), tmp_path, peaked)
    assert ablate.load_run(tmp_path).table.tuned_to_an_edge.tolist() == [False, True, True]
    shown = command(capsys, "table", tmp_path)
    assert "0.02 (edge)" in shown and "block=attention: its best rate is the highest that was tried" in shown
