"""Run folders with made-up results, written through the store, for tests that need no training."""

import hashlib
import itertools
import math
import random
from dataclasses import replace

from ablate.analysis.metrics import all_scores, predictions_from
from ablate.store.files import digest_of, write_atomically
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.heartbeat import HEARTBEAT, Heartbeat
from ablate.store.predictions import PredictionFiles, encode, other_test_split
from ablate.store.records import (
    Arm,
    DataSummary,
    Epoch,
    Fold,
    Latency,
    LaunchRecord,
    Manifest,
    Timing,
    TrialRecord,
)

MODEL = {"block": "spatial_mlp", "shift": "mask", "embed_dim": 24, "depths": [2, 2], "mlp_ratio": 2}
TRAIN = {"epochs": 4, "lr": 0.005}
SPACE = {
    "model.block": ["spatial_mlp", "attention"],
    "model.shift": ["pad", "mask", "cyclic", "none"],
    "model.embed_dim": [12, 16, 24, 32, 48],
    "model.depths": [[2, 2], [4, 2], [2, 6]],
    "model.mlp_ratio": [1, 2, 4],
}
HOSTILE = [
    "<img src=x onerror='window.hacked=1'></script><b>bold</b>",
    r"$\alpha$ \input{x} 50% a_b & #1 ~^ %{x}",
    "=SUM(A1:A9)",
    "[é ß α 模型 🙂] | *x* &lt; <!--",
]
START = 1_790_000_000.0


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def record(trial, accuracy=0.8, factors=None, **fields):
    """A complete trial of the small model with `factors` applied. `fields` override anything."""
    factors = factors or {}
    model = MODEL | {key[6:]: value for key, value in factors.items() if key.startswith("model.")}
    train = TRAIN | {key[6:]: value for key, value in factors.items() if key.startswith("train.")}
    status = fields.get("status", "complete")
    epochs = {"complete": train["epochs"], "failed": 0}.get(status, 1)
    weights = model["embed_dim"] ** 2 * sum(model["depths"]) * (2 * model["mlp_ratio"] + 1)
    weights *= 1.5 if model["block"] == "attention" else 1
    stages = [
        {
            "block": model["block"],
            "depth": depth,
            "width": model["embed_dim"] << index,
            "map_size": [8 >> index] * 2,
            "heads": 2 << index,
            "window": [4, 4],
            "shift": model["shift"] if index == 0 else "none",
            "mlp_ratio": model["mlp_ratio"],
        }
        for index, depth in enumerate(model["depths"])
    ]
    defaults = {
        "name": f"trial-{trial}",
        "status": "complete",
        "key": digest((model, train)),
        "function_key": digest((model | {"shift": model["shift"].replace("pad", "mask")}, train)),
        "seed": 0,
        "model": model,
        "train": train,
        "traits": {"block": model["block"], "shift": model["shift"]},
        "stages": stages,
        "flops": round(weights * (72 if model["shift"] == "pad" else 64)),
        "params": round(weights * (1.5 + model["depths"][-1] / 2)),
        "curve": [
            Epoch(
                epoch=e,
                loss=2 / e,
                scores={"accuracy": (accuracy or 0.3) * (1 - 0.2 * (1 / e - 1 / epochs))},
                seconds=5,
            )
            for e in range(1, epochs + 1)
        ],
        "device": "cpu",
        "finished": None if status == "running" else START + 20 * trial,
    }
    scores = {"accuracy": accuracy} if status in ("complete", "stopped") else {}
    return TrialRecord(trial=trial, scores=scores, factors=factors, **defaults | fields)


def manifest(name="demo", kind="search", fingerprint="f" * 16, classes=("shirt", "shoe"), **fields):
    data = DataSummary(
        source="fashion_mnist_sample",
        fingerprint=fingerprint,
        classes=list(classes),
        channels=1,
        image_size=(32, 32),
        mean=[0.3],
        std=[0.35],
        resize="bilinear",
        train_images=10_000,
        val_images=2_000,
    )
    defaults = {
        "study": {"name": name, "model": MODEL, "train": TRAIN},
        "defaults": {},
        "metric": "accuracy",
        "factors": list(SPACE),
        "launches": [
            LaunchRecord(started=START, versions={"ablate": "0.1.0", "torch": "2.14.1"}, device="2 CPU cores")
        ],
    }
    return Manifest(name=name, kind=kind, data=data, **defaults | fields)


def search(trials=24, seed=0, mixed=True, **fields):
    """Accuracy rises with FLOPs, attention costs three points, and nothing else matters."""
    rng = random.Random(seed)
    failures = {
        5: {"status": "stopped", "reason": "behind models of similar cost after epoch 1"},
        11: {"status": "diverged", "reason": "the loss became NaN in epoch 2"},
        17: {"status": "failed", "reason": "out of memory"},
    }
    records = []
    for trial in range(trials):
        factors = {key: rng.choice(values) for key, values in SPACE.items()} | {"train.lr": 10 ** rng.uniform(-3, -2)}
        accuracy = 0.8 + 0.02 * math.log(record(trial, factors=factors).flops / 1e6) + rng.gauss(0, 0.005)
        accuracy -= 0.03 * (factors["model.block"] == "attention")
        failure = failures.get(trial % 20, {}) if mixed else {}
        records.append(record(trial, round(accuracy - 0.06 * bool(failure), 4), factors, **failure))
    return Snapshot(manifest(**{"factors": [*SPACE, "train.lr"]} | fields), records)


def few_models(**fields):
    records = [
        record(0, 0.70, {"model.embed_dim": 8}, flops=45_234, params=5000),
        record(1, 0.80, {"model.embed_dim": 16}, flops=2_010_000, params=3000),
        record(2, 0.85, {"model.embed_dim": 32}, flops=3_004_000, params=9000),
        record(3, 0.75, {"model.embed_dim": 48, "model.block": "attention"}, flops=5_000_000, params=1000),
        record(4, 0.90, {"model.embed_dim": 64}, flops=1_000_000, status="stopped", reason="too slow"),
        record(5, status="failed", reason="out of memory"),
    ]
    return Snapshot(manifest(**fields), records)


def ablation(arms, design="arms", name="demo", **settings):
    """`arms` maps a name to (factors, an accuracy per seed); None diverged. The first arm is the baseline."""
    listed, records, seeds = [], [], max(len(accuracies) for _, accuracies in arms.values())
    for arm, (factors, accuracies) in arms.items():
        example = record(0, factors=factors)
        identity = example.model_dump(include={"key", "function_key", "flops", "params"})
        if all(other.key != example.key for other in listed):
            for seed, accuracy in enumerate(accuracies):
                outcome = {"status": "diverged", "reason": "the loss became NaN"} if accuracy is None else {}
                records.append(record(len(records), accuracy, factors, seed=seed, arm=arm, **outcome))
        listed.append(Arm(name=arm, baseline=not listed, factors=factors, seeds=seeds, **identity))
    section = {"design": design, "seeds": seeds, "match": None, "tune": None, "margin": 0.005, "alpha": 0.05}
    fields = {"study": {"name": name, "ablation": section | settings}, "factors": list(listed[0].factors)}
    return Snapshot(manifest(name, "ablation", arms=listed, seeds=list(range(seeds)), **fields), records)


def grid(space, truth, seeds=5, deviation=0.003, seed=0):
    """A full grid whose cells have the mean `truth(*values)`. The first value of each factor is the baseline's."""
    rng = random.Random(seed)
    arms = {
        ", ".join(map(str, values)): (
            dict(zip(space, values, strict=True)),
            [truth(*values) + rng.gauss(0, deviation) for _ in range(seeds)],
        )
        for values in itertools.product(*space.values())
    }
    return ablation(arms, design="grid")


def crossed(arms, space, scores, cumulative=False, **settings):
    """Named arms, as a map from name to factors, in each condition. `scores(name, *levels)` gives each seed's."""
    listed, records, parts = [], [], {}
    for levels in itertools.product(*space.values()):
        condition = dict(zip(space, levels, strict=True))
        data = {key[5:]: level for key, level in condition.items() if key.startswith("data.")}
        dataset = digest(data) if data else None
        if data:
            part = manifest(fingerprint=dataset, study={"data": data}).data_part
            parts[dataset] = part.model_copy(
                update={"data": part.data.model_copy(update={"source": data.get("source", "s")})}
            )
        suffix = ", ".join(f"{key.partition('.')[2]}={level}" for key, level in condition.items())
        names = [f"{variant}, {suffix}" for variant in arms]
        for at, (variant, changes) in enumerate(arms.items()):
            factors, accuracies = condition | changes, scores(variant, *levels)
            example = record(0, factors=factors)
            keys = {name: digest((getattr(example, name), dataset)) for name in ("key", "function_key")}
            if all(other.key != keys["key"] for other in listed):
                for seed, accuracy in enumerate(accuracies):
                    fields = keys | ({"status": "diverged"} if accuracy is None else {})
                    records.append(
                        record(len(records), accuracy, factors, seed=seed, arm=names[at], dataset=dataset, **fields)
                    )
            place = {"variant": variant, "condition": condition, "against": names[max(at - 1, 0) if cumulative else 0]}
            facts = keys | place | {"flops": example.flops, "params": example.params, "dataset": dataset}
            listed.append(Arm(name=names[at], baseline=not listed, factors=factors, seeds=len(accuracies), **facts))
    section = {
        "design": "cumulative" if cumulative else "arms",
        "seeds": listed[0].seeds,
        "margin": 0.005,
        "alpha": 0.05,
        "summaries": True,
    }
    study = {
        "ablation": section | {"arms": arms} | settings,
        "space": {key: {"choice": levels} for key, levels in space.items()},
    }
    fields = {"arms": listed, "factors": list(listed[-1].factors), "datasets": parts}
    found = manifest("demo", "ablation", study=study, **fields)
    if first := parts.get(listed[0].dataset):
        found = found.model_copy(update={"data": first.data, "study": study | {"data": first.settings}})
    return Snapshot(found, records)


def around(truth):
    """For `crossed`: three seeds, close to the mean that `truth` gives."""
    return lambda *point: [truth(*point) + noise for noise in (-0.001, 0, 0.001)]


def at_lengths(arms, truth, lengths=(3, 12)):
    """The means are `truth(name, epochs)`."""
    return crossed(arms, {"train.epochs": list(lengths)}, around(truth))


def confirmed(snapshot, original, validation, test):
    """Add retrainings of the trial `original` on fresh seeds."""
    for index, (accuracy, test_accuracy) in enumerate(zip(validation, test, strict=True)):
        fresh = {
            "phase": "confirm",
            "seed": 1000 + index,
            "test_scores": {"accuracy": test_accuracy},
            "key": original.key,
            "dataset": original.dataset,
            "test_fingerprint": snapshot.manifest.on(original.dataset).test_fingerprint,
        }
        snapshot.records.append(record(len(snapshot.records), accuracy, original.factors, **fresh))
    return snapshot


def confirmed_arms(snapshot, test):
    """Add fresh seeds of the arms in `test`, which maps a name to its test accuracies."""
    for name, accuracies in test.items():
        original = next(trial for trial in snapshot.records if trial.arm == name)
        confirmed(snapshot, original, [original.accuracy] * len(accuracies), accuracies)
    return snapshot


def changed(snapshot, **fields):
    """With these fields of the manifest."""
    return replace(snapshot, manifest=snapshot.manifest.model_copy(update=fields))


def in_folds(snapshot, count):
    """Each trial becomes one for each fold. The folds' fingerprints are fold0, fold1 and so on."""
    folds = [Fold(fingerprint=f"fold{n}", train_images=8, val_images=2, mean=[0.3], std=[0.3]) for n in range(count)]
    pairs = enumerate(itertools.product(snapshot.records, range(count)))
    records = [each.model_copy(update={"trial": trial, "fold": fold}) for trial, (each, fold) in pairs]
    study = snapshot.manifest.study | {"data": {"folds": count}}
    data = snapshot.manifest.data.model_copy(update={"folds": folds})
    return replace(changed(snapshot, data=data, study=study), records=records)


def with_predictions(snapshot, run_folder, labels, logits):
    """`labels` are `SplitLabels` by fingerprint. All scores then follow from `logits(record, fingerprint)`."""
    files, records = PredictionFiles(RunFolder(run_folder).predictions.folder), []
    files.write_all_labels(labels)
    for each in snapshot.records:
        own = snapshot.manifest.on(each.dataset)
        splits = {"val": own.data.val_fingerprint(each.fold)}
        others = {other_test_split(test): test for test in own.other_tests.values() if each.phase == "confirm"}
        splits |= ({"test": each.test_fingerprint} if each.test_fingerprint else {}) | others
        found = {split: predictions_from(labels[at].labels, logits(each, at)) for split, at in splits.items()}
        scores = {split: all_scores(labels[at].labels, found[split]) for split, at in splits.items()}
        write_atomically(files.trial_file(each.trial), content := encode(found))
        update = {"scores": scores["val"], "test_scores": scores.get("test", {})}
        update["other_test_scores"] = {test: scores[split] for split, test in others.items()}
        records.append(each.model_copy(update=update | {"files": {"predictions": digest_of(content)}}))
    return replace(snapshot, records=records, predictions=files)


def timed(snapshot, milliseconds, batch_size=1, device="Test CPU", runtime="torch"):
    """Add a latency measurement. `milliseconds(record)` is None for a model that was not timed."""
    timings = {
        r.key: Timing(median_ms=ms, p95_ms=1.2 * ms, images_per_second=1000 * batch_size / ms)
        for r in snapshot.records
        if (ms := milliseconds(r))
    }
    measured = START + len(snapshot.latencies)
    snapshot.latencies.append(
        Latency(device=device, batch_size=batch_size, threads=1, runtime=runtime, measured=measured, timings=timings)
    )
    return snapshot


def beat(folder, **fields):
    """A heartbeat, by default of this process."""
    write_atomically(folder.path / HEARTBEAT, Heartbeat(**{"done": 0, "total": 1} | fields).model_dump_json())


def write(path, snapshot):
    folder = RunFolder(path)
    folder.write_manifest(snapshot.manifest)
    for trial in snapshot.records:
        folder.write_record(trial)
    for latency in snapshot.latencies:
        folder.write_latency(latency)
    return folder
