"""Files of earlier formats and releases, as today's. This happens on reading, and changes no file."""

from typing import Any

from ablate.study.defaults import completed

Content = dict[str, Any]

_FORMAT_1_DEFAULTS: dict[str, Content] = {
    "data": {"source": "fashion_mnist_sample", "root": "~/.cache/ablate/data", "image_size": 32, "channels": None}
    | {"val_fraction": 0.1, "fraction": 1.0, "seed": 0, "cache_bytes": 2_000_000_000},
    "model": {"block": "attention", "shift": "mask", "patch_size": 4, "embed_dim": 24, "depths": [2, 2]}
    | {"window_size": 4, "mlp_ratio": 4.0, "position": "relative", "pool": "avg", "drop_path": 0.0, "options": {}}
    | dict.fromkeys(["preset", "heads", "head_dim", "embed_norm", "norm_eps", "weights"]),
    "train": {"epochs": 4, "batch_size": 32, "lr": 0.005, "optimizer": "adamw", "weight_decay": 0.05}
    | {"schedule": "linear", "warmup": 0.2, "warmup_epochs": None, "min_lr": 0.0, "label_smoothing": 0.1}
    | {"clip_grad": 1.0, "crop": "none", "flip": False, "precision": "auto"}
    | dict.fromkeys(["randaugment", "mixup", "cutmix", "erasing"], 0.0),
    "search": {"trials": 16, "sampler": "cost_aware", "seed": 0, "early_stopping": False}
    | dict.fromkeys(["min_flops", "max_flops", "max_params", "time_limit"]),
    "ablation": {"design": "one_at_a_time", "arms": {}, "seeds": 5, "match": None, "tune": None}
    | {"margin": 0.005, "alpha": 0.05},
}
UNKNOWN_TEST = "unknown"  # format 1 did not note which test split a confirmation was scored on


def _scores(accuracy: float | None) -> Content:
    return {} if accuracy is None else {"accuracy": accuracy}


def upgraded_curve(curve: list[Content], version: int) -> list[Content]:
    return [epoch | {"scores": _scores(epoch["accuracy"])} for epoch in curve] if version < 2 else curve


def upgraded_record(record: Content, version: int) -> Content:
    if version < 2:
        blocks, shifts = ({stage[key] for stage in record["stages"]} for key in ("block", "shift"))
        record = record | {
            "traits": {"block": " + ".join(sorted(blocks)), "shift": " + ".join(sorted(shifts - {"none"})) or "none"},
            "curve": upgraded_curve(record.get("curve", []), version),
            "scores": _scores(record.get("accuracy")),
            "test_scores": _scores(record.get("test_accuracy")),
            "test_fingerprint": UNKNOWN_TEST if record.get("phase") == "confirm" else None,
        }
    if "files" not in record and record.get("status") == "complete":
        # Predictions came with the other metrics.
        kept = {"weights": record.get("phase", "main") == "main", "predictions": "auc" in record["scores"]}
        record = record | {"files": {name: None for name, is_kept in kept.items() if is_kept}}
    return record | {name: completed(name, record[name]) for name in ("model", "train")}


def _with_conditions(arms: list[Content]) -> list[Content]:
    """Named arms at several lengths, each of which was compared with the first arm of its length."""
    firsts: dict[int, str] = {}
    crossed = []
    for arm in arms:
        epochs = arm["factors"]["train.epochs"]
        variant, against = arm["name"].removesuffix(f", epochs={epochs}"), firsts.setdefault(epochs, arm["name"])
        crossed.append(arm | {"variant": variant, "condition": {"train.epochs": epochs}, "against": against})
    return crossed


def upgraded_manifest(manifest: Content, version: int) -> Content:
    if version < 2:
        folder, rates = manifest.get("study_folder"), (manifest["study"].get("ablation") or {}).get("tune") or []
        asked = {"seeds": len(manifest.get("seeds", [])), "rates_tried": sorted(rates)}
        manifest = manifest | {
            "metric": "accuracy",
            "arms": [arm | asked for arm in manifest.get("arms", [])],
            "defaults": {f"{name}.{k}": v for name, section in _FORMAT_1_DEFAULTS.items() for k, v in section.items()},
            "study_file": f"{folder}/{manifest['name']}.yaml" if folder else None,  # where the name was not set
            "test_fingerprint": UNKNOWN_TEST,
        }
    if (data := manifest["study"].get("data")) and "crop_from" not in data:  # it followed from the size of the cache
        crop_from = "original" if manifest["data"].get("streamed") else "copy"
        manifest = manifest | {
            "study": manifest["study"] | {"data": data | {"crop_from": crop_from}},
            "defaults": manifest["defaults"] | {"data.crop_from": crop_from},
        }
    if "test_splits" not in manifest and (test := manifest.get("test_fingerprint")) not in (None, UNKNOWN_TEST):
        split = {"images": test, "fit": manifest["data"].get("fit", "crop"), "source": manifest["data"]["source"]}
        manifest = manifest | {"test_splits": {test: split}}
    arms, design = manifest.get("arms", []), (manifest["study"].get("ablation") or {}).get("design")
    if design == "arms" and manifest["study"].get("space") and not any("variant" in arm for arm in arms):
        manifest = manifest | {"arms": _with_conditions(arms)}
    sections = {name: completed(name, part) for name, part in manifest["study"].items() if isinstance(part, dict)}
    return manifest | {"study": manifest["study"] | sections}
