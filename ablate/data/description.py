"""What `ablate check` shows of a data set."""

from pathlib import Path
from typing import Any

import numpy as np

from ablate.data.dataset import Dataset, Split
from ablate.data.loading import dataset_of, scored_test_of
from ablate.data.other_tests import open_other_tests
from ablate.data.sources.opening import open_source
from ablate.data.sources.source import Notify, silent
from ablate.data.sources.torch_datasets import UserDatasets
from ablate.errors import InputError
from ablate.study.data import DataSpec

SIZES_LISTED = 5


def describe(
    spec: DataSpec,
    notify: Notify = silent,
    *,
    datasets: UserDatasets | None = None,
    cropped: bool = False,
    folder: Path = Path(),
) -> tuple[Dataset, dict[str, Any]]:
    """A test set's faults stop no search, so they are only told. `folder` is the study's."""
    with open_source(spec, notify, datasets) as source:
        dataset, sizes, val_held_out = dataset_of(source, spec, notify, cropped)
        splits = {"train": dataset.train, "val": dataset.val}
        problems = []
        try:
            test, test_sizes = scored_test_of(source, spec, dataset, notify)
            sizes += test_sizes
            if test:
                splits["test"] = test
        except InputError as error:
            problems.append(str(error))
            notify(f"The test split cannot be scored. {error}")
    return dataset, {
        "classes": dataset.classes,
        **dataset.preparation.model_dump(mode="json"),
        "group": dataset.group,
        "streamed": dataset.streamed,
        "val_held_out": val_held_out,
        "splits": {name: _counts(split, dataset.classes) for name, split in splits.items()},
        "folds": [{"train": fold.train_images, "val": fold.val_images} for fold in dataset.folds],
        "original_sizes": {
            "distinct": len(sizes),
            "smallest": list(min(sizes, key=lambda size: size[0] * size[1])),
            "largest": list(max(sizes, key=lambda size: size[0] * size[1])),
            "commonest": [{"size": list(size), "images": count} for size, count in sizes.most_common(SIZES_LISTED)],
        },
        "test_problems": problems,
        "other_tests": {} if problems else _other_tests(spec, dataset, splits.get("test"), notify, folder),
    }


def _counts(split: Split, classes: list[str]) -> dict[str, Any]:
    counts = np.bincount(split.labels, minlength=len(classes)).tolist()
    groups = {} if split.groups is None else {"groups": len(np.unique(split.groups))}
    return {"images": len(split), "per_class": dict(zip(classes, counts, strict=True)), **groups}


def _other_tests(spec: DataSpec, dataset: Dataset, test: Split | None, notify: Notify, folder: Path) -> dict[str, int]:
    """How many images each has."""
    try:
        return {name: len(split) for name, split in open_other_tests(spec, dataset, test, notify, folder).items()}
    except InputError as error:
        notify(f"`confirm` will fail. {error}")
        return {}
