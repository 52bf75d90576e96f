"""Random edits, interrupts and launches, with real training: the run always answers its present file."""

import json
import random
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest

import ablate
from ablate.analysis.trials import in_study
from ablate.commands.export import export_run
from ablate.errors import InputError
from ablate.execution.workers.inline import InlineExecutor
from ablate.report.tables.result import result_table
from ablate.store.folder import RunFolder
from ablate.store.integrity import checked_weights
from tests.execution.harm import deleted, swapped, torn, zeroed
from tests.execution.made_up import confirm_on, run_on
from tests.studies import TINY, records, study, write_study

BLOCKS, WIDTHS = ["spatial_mlp", "pooling", "identity"], [4, 8, 12]


class Watched(InlineExecutor):
    """Counts each finished trial, and is interrupted after so many events."""

    def __init__(self, finished, at_once, events):
        super().__init__(at_once)
        self.finished, self.events, self.slots = finished, events, {}

    def submit(self, task, resources):
        record = task.record
        self.slots[record.trial] = record.phase, record.seed, json.dumps([record.model, record.train])
        super().submit(task, resources)

    def poll(self):
        if (left := self.events) == 0:
            raise KeyboardInterrupt
        if event := super().poll():
            self.events = left - 1
            self.finished[self.slots[event.trial]] += event.kind == "complete"
        return event


def flops(block, width):
    return ablate.measure(TINY | {"block": block, "embed_dim": width}, 16, 1, 10).flops


def some_of(values, rng, least):
    return rng.sample(values, rng.randint(least, len(values)))


def search_edits(rng):
    return {
        "blocks": some_of(BLOCKS, rng, 1),
        "widths": [4, *some_of(WIDTHS[1:], rng, 0)],
        "trials": rng.randint(1, 6),
        "max_flops": rng.choice([None, 10_000, 25_000]),
        "sampler": rng.choice(["random", "tpe"]),
    }


def ablation_edits(rng):
    return {
        "blocks": some_of(BLOCKS, rng, 2),
        "baseline": rng.choice(BLOCKS),
        "seeds": rng.randint(1, 3),
        "tune": rng.choice([None, [0.01, 0.03], [0.03, 0.1]]),
        "match": rng.choice([None, "params"]),
    }


def content_of(images, settings):
    rest = {key: value for key, value in settings.items() if key not in ("blocks", "widths", "baseline")}
    space, train = {"model.block": {"choice": settings["blocks"]}}, {"batch_size": 200}
    if "widths" in settings:
        return study(
            images, train=train, space=space | {"model.embed_dim": {"choice": settings["widths"]}}, search=rest
        )
    return study(images, train=train, model={"block": settings["baseline"]}, space=space, ablation=rest)


def undominated(rows):
    """Of (name, FLOPs, score)."""
    return {n for n, f, s in rows if not any(g <= f and t >= s and (g, t) != (f, s) for _, g, t in rows)}


def check_search(run, settings, finished_launch):
    budget, trials = settings["max_flops"] or float("inf"), run.trials
    held = {model for model in product(settings["blocks"], settings["widths"]) if flops(*model) <= budget}
    stored = [r for r in run.snapshot.records if r.phase == "main" and (r.model["block"], r.model["embed_dim"]) in held]
    assert trials["trial"].tolist() == [record.trial for record in stored]
    assert list(zip(trials["model.block"], trials["model.embed_dim"], strict=True)) == [
        (record.model["block"], record.model["embed_dim"]) for record in stored
    ]
    front = undominated([(r.trial, r.flops, r.accuracy) for r in stored if r.status == "complete"])
    assert set(run.front["trial"]) == set(run.table.get("trial", ())) == front
    assert not finished_launch or len(trials) >= min(settings["trials"], len(held))
    return front, set(trials["trial"][trials["score"] == trials["score"].max()])


def check_ablation(run, settings, finished_launch):
    baseline, trials, table = settings["baseline"], run.trials, run.table.set_index("arm")
    blocks = {"baseline": baseline} | {f"block={block}": block for block in settings["blocks"] if block != baseline}
    assert table["model.block"].to_dict() == blocks
    by_number = {record.trial: record for record in run.snapshot.records}
    for row in trials.itertuples():
        record = by_number[row.trial]
        assert (record.model["block"], record.flops) == (blocks[row.arm], table["flops"][row.arm])
        assert record.train["lr"] == (table["tuned_lr"][row.arm] if settings["tune"] else 0.01)
        assert settings["match"] or record.model["embed_dim"] == TINY["embed_dim"]
    complete = trials[trials["status"] == "complete"]
    means = complete.groupby("arm")["score"].mean()
    assert means.to_dict() == pytest.approx(table["mean"].dropna().to_dict())
    # While some arm has all its seeds, one that still waits for any is kept off the front.
    whole = [arm for arm in means.index if not table["unfinished"][arm]] or means.index
    assert set(run.front["arm"]) == undominated([(arm, table["flops"][arm], table["mean"][arm]) for arm in whole])
    if finished_launch:
        assert set(product(blocks, range(settings["seeds"]))) <= set(zip(trials["arm"], trials["seed"], strict=True))
    best = complete[complete["arm"].map(table["mean"]) == table["mean"].max()]
    return set(complete["trial"]), set(best["trial"][best["score"] == best.groupby("arm")["score"].transform("max")])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("edits", "check"), [(search_edits, check_search), (ablation_edits, check_ablation)])
def test_everything_agrees_with_the_present_file_and_no_trial_is_lost_or_trained_twice(
    images, tmp_path, edits, check, seed
):
    rng, out, finished, ended = random.Random(seed), tmp_path / "run", Counter(), {}
    settings = edits(rng)
    for step in range(8):
        settings |= dict(rng.sample(sorted(edits(rng).items()), rng.randint(0, 2)))
        file = write_study(tmp_path / "study.yaml", content_of(images, settings))
        executor = Watched(finished, rng.randint(1, 3), rng.choice([-1, rng.randrange(25)]))
        finished_launch = False
        with suppress(KeyboardInterrupt):
            finished_launch = bool(run_on(executor, file, out))

        run = ablate.load_run(out)
        to_confirm, best = check(run, settings, finished_launch)
        assert not finished_launch or set(run.trials["status"]) == {"complete"}
        shown = [name for name in ("trial", "status", "score", "pareto", "arm", "model.block") if name in run.trials]
        csv = pd.read_csv(out / "trials.csv")
        pd.testing.assert_frame_equal(csv[shown], run.trials[shown], check_dtype=False)
        if best:
            export_run(out, tmp_path / str(step), None, {}, onnx=False)
            assert json.loads((tmp_path / str(step) / "config.json").read_text())["origin"]["trial"] in best
        if best and rng.random() < 0.5:
            keys = {record.key for record in records(out) if record.trial in to_confirm}
            earlier = {record.key for record in records(out) if record.phase == "confirm"}
            after = confirm_on(Watched(finished, 2, -1), out, 1).records
            assert {record.key for record in after if record.phase == "confirm"} == earlier | keys
            assert ablate.load_run(out).table["confirm_n"].sum() == len(keys)

        now = {record.trial: record for record in records(out) if record.ended}
        assert now.items() >= ended.items()
        ended = now
        assert set(finished.values()) <= {0, 1} and finished.total() == len(ended)


def data_edits(rng):
    return {
        "source": rng.choice(["clean", "noisy"]),
        "group": rng.choice(["none", "patient_id"]),
        "fit": rng.choice(["stretch", "crop"]),
        "seeds": rng.randint(2, 3),
    }


def on_patients(sources, kind, source, group, fit, seeds):
    sections = {"ablation": {"seeds": seeds}} if kind == "ablation" else {"search": {"sampler": "random"}}
    space, train = {"model.block": {"choice": BLOCKS[:2]}}, {"epochs": 1, "batch_size": 15}
    return study(sources[source], data={"group": group, "fit": fit}, train=train, space=space, **sections)


def shown_scores(run):
    shown = (record for phase in ("main", "confirm") for record in in_study(run.snapshot, phase))
    return {(r.phase, r.key, r.seed): (r.scores, r.test_scores) for r in shown if r.status == "complete"}


def harm_a_file(out, rng):
    if (folder := rng.choice(["weights", "predictions", "trials", ""])) and len(
        files := sorted(out.glob(f"{folder}/*.[js]*"))
    ) > 1:
        rng.choice([zeroed, torn, deleted, swapped])(rng.choice(files))
    elif (out / "run.json").exists():
        rng.choice([zeroed, torn, deleted])(out / "run.json")


@pytest.mark.parametrize(
    ("kind", "seed"),
    [("ablation", 0), ("search", 1), *(pytest.param("ablation", seed, marks=pytest.mark.slow) for seed in (2, 3))],
)
def test_every_shown_score_is_that_of_a_fresh_run_of_the_present_file(sources, tmp_path, kind, seed):
    @cache
    def fresh(fresh_seeds, **settings):
        folder = tmp_path / f"fresh-{fresh_seeds}-{'-'.join(map(str, settings.values()))}"
        run_on(InlineExecutor(), on_patients(sources, kind, **settings), folder)
        if fresh_seeds:
            confirm_on(InlineExecutor(), folder, fresh_seeds)
        return ablate.load_run(folder)

    rng, out = random.Random(seed), tmp_path / "run"
    settings = data_edits(rng)
    for step in range(6):
        settings |= dict(rng.sample(sorted(data_edits(rng).items()), rng.randint(1, 2)))
        content = on_patients(sources, kind, **settings)
        with suppress(KeyboardInterrupt):
            run_on(Watched(Counter(), 2, rng.randrange(12)), content, out)
        interrupted = shown_scores(ablate.load_run(out))
        run_on(InlineExecutor(), content, out)
        notes = " ".join(result_table(RunFolder(out).read()).notes)
        if step == 0 or rng.random() < 0.5 or "ablate confirm makes them again" in notes:
            other = sources["clean" if settings["source"] == "noisy" else "noisy"]
            with pytest.raises(InputError, match="does not hold the test split"):
                confirm_on(InlineExecutor(), out, 2, [f"data.source={other}"])
            confirm_on(InlineExecutor(), out, rng.randint(2, 3))

        run = ablate.load_run(out)
        table, found = run.table, shown_scores(run)
        assert found.items() >= interrupted.items()
        # Seeds that the file no longer asks for still count, so the fresh run is given as many.
        seeds, fresh_seeds = (len({seed for phase, _, seed in found if phase == each}) for each in ("main", "confirm"))
        oracle = fresh(fresh_seeds, **settings | {"seeds": seeds})
        expected = shown_scores(oracle)
        assert all(scores == expected[trial] for trial, scores in found.items())
        assert kind == "search" or min(table["n"]) >= settings["seeds"]
        if found.keys() == expected.keys():  # or else a record is lost of a seed that nothing asks for
            check_against(table, oracle.table)
        for trial in run.trials["trial"]:
            assert run.predictions(trial)["correct"].mean() == run.trials.set_index("trial")["accuracy"][trial]
            checked_weights(RunFolder(out), next(record for record in run.snapshot.records if record.trial == trial))
        harm_a_file(out, rng)


def check_against(table, fresh):
    """Earlier looks widen the interval of a difference, and change no other figure."""
    assert list(table) == list(fresh)
    same = fresh.filter(regex="mean|std|score|accuracy|difference$|^(confirm|test)_(low|high)").columns
    np.testing.assert_allclose(table[same].astype(float), fresh[same].astype(float))
    for low, high in (("low", "high"), ("test_difference_low", "test_difference_high")):
        if low in fresh:
            assert not ((table[low] > fresh[low] + 1e-9) | (table[high] < fresh[high] - 1e-9)).any()
            assert table[low].isna().equals(fresh[low].isna())
    if "level" in fresh and table["level"].equals(fresh["level"]):
        np.testing.assert_allclose(table[["low", "high"]], fresh[["low", "high"]])
