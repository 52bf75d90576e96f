"""Defaults over time: a run keeps those that it began with, and a new setting changes nothing that is stored."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic_core import to_jsonable_python

from ablate.study.model import family_of, takes
from ablate.study.presets import preset_of
from ablate.study.problems import section_type
from ablate.study.recipes import RECIPES, recipe_defaults
from ablate.study.sections import StudySpec

KEPT_SECTIONS = ("data", "model", "train", "search", "ablation")  # `resources` changes no result
ALWAYS_PRESENT = ("data", "model", "train")

# For each setting that the first release lacked, the value that does what ablate did without it. Whatever was stored
# without the setting is read with this value, so an entry never changes. Without an entry, the default stands in.
BEFORE_IT_EXISTED: dict[str, Any] = {
    **{"data.factory": None, "data.images": None, "data.exclude": [], "data.group": "none", "data.layout": "literal"},
    **{"data.fit": "crop", "data.eval_crop": 1.0, "data.pixel_range": "full", "data.train_on_val": False},
    "data.columns": dict.fromkeys(["path", "label", "split", "train", "val", "test"]),
    **{"model.init": "conv_default", "train.drop_last": False, "train.lamb_clip": 1.0},
    **{"model.timm": None, "model.factory": None, "model.args": {}, "model.pretrained": False},
    **{"model.input_size": None, "model.normalise": "data", "model.widths": None, "model.layer_scale": None},
    **{"model.norm": "layer", "model.act": "gelu", "model.mlp": "plain"},
    **{"model.stem": "patch", "model.downsample": "merge", "ablation.resize": None},
    **{"model.ema": False, "train.head_lr_factor": 1.0},
    **{"model.keep_head": True, "model.output": "logits", "model.roles": "declared"},
    **{"search.budget": None, "search.cost": "flops", "search.max_latency": None, "search.latency_device": None},
    **{"search.latency_batch_size": 1, "search.latency_threads": 1, "search.latency_runtime": "torch"},
    **{"metric": "accuracy", "train.class_weights": "none", "ablation.max_seeds": 20},
    **{"data.group_paths": "all", "data.duplicates": "exact", "data.labels": "classes"},
    **{"data.parquet_splits": "pooled", "data.shards": "any", "data.hub_splits": False},
    **{"train.augment": "none", "train.loss": "cross_entropy", "train.optimizer_args": {}, "train.ema": 0.0},
    **{"train.freeze": "none", "train.layer_decay": 1.0, "train.teacher": None, "train.teacher_factory": None},
    **{"train.teacher_weight": 0.5, "train.teacher_temperature": 2.0},
    **{"data.folds": None, "data.test_fraction": None, "data.tests": {}},
    "ablation.summaries": False,
    "data.crop_from": "copy",  # of cached images; `store.migrations` gives a streamed run its own
}


@cache
def present_defaults() -> dict[str, Any]:
    """By dotted key. None stands for a value that follows from other keys."""
    return {"metric": StudySpec.model_fields["metric"].default} | {
        f"{name}.{key}": to_jsonable_python(field.default)
        for name in KEPT_SECTIONS
        if (section := section_type(StudySpec, name))
        for key, field in section.model_fields.items()
    }


def completed(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """A stored section, with the settings that have been added since."""
    added = {key.partition(".")[2]: value for key, value in BEFORE_IT_EXISTED.items() if key.startswith(f"{name}.")}
    return dict(section) | {key: value for key, value in added.items() if _is_unset(name, key, section)}


def _is_unset(name: str, key: str, section: Mapping[str, Any]) -> bool:
    """A key of another family of models is not unset: it has no place in the section."""
    return key not in section and (name != "model" or takes(family_of(section), key))


def defaults_to_record() -> dict[str, Any]:
    return present_defaults() | {"recipes": RECIPES}


def with_run_defaults(content: Mapping[str, Any], recorded: Mapping[str, Any] | None) -> dict[str, Any]:
    """A study's sections, in which each unset key whose default has changed takes the one that the run `recorded`."""
    content = dict(content)
    model, train = content.get("model", {}), content.get("train", {})
    if isinstance(model, dict) and isinstance(train, dict):
        recipes = RECIPES if recorded is None else recorded.get("recipes", {})
        content["train"] = recipe_defaults(recipes, model, train) | train
    if recorded is None:
        return content
    content.setdefault("metric", recorded.get("metric", BEFORE_IT_EXISTED["metric"]))
    for dotted, present in present_defaults().items():
        name, _, key = dotted.partition(".")
        section = content.get(name, {} if name in ALWAYS_PRESENT else None)
        if not isinstance(section, dict) or not _is_unset(name, key, section):
            continue
        if dotted not in recorded:  # the presets of that time lacked it too
            if dotted in BEFORE_IT_EXISTED:
                content[name] = section | {key: BEFORE_IT_EXISTED[dotted]}
        elif recorded[dotted] != present and key not in preset_of(section):
            content[name] = section | {key: recorded[dotted]}
    return content
