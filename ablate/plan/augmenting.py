"""What `train.augment: auto` means for a study's data and length. It is one choice, for all that the study compares."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ablate.console import notify
from ablate.data.dataset import Dataset
from ablate.formatting import counted
from ablate.store.records import TrialRecord
from ablate.study.recipes import AUGMENTATION_KEYS, MIXING
from ablate.study.study import Study
from ablate.study.train import LENGTH
from ablate.training.batches.symmetries import Symmetries

# Augmentation repays its cost once a model starts to learn its images by heart, and more images take more passes.
FLIP_FROM, CROP_FROM, MIXING_FROM = 4, 6, 50  # epochs
FEW_IMAGES = 2000  # beyond these, the last two grow with the fourth root of the number
ALIGNED_CROP_FROM = 20  # for aligned images, which are never mixed


def automatic_augmentation(dataset: Dataset, epochs: int, may_mix: bool = True) -> tuple[dict[str, Any], list[str]]:
    """The keys of `train` to set, and what the images showed."""
    if epochs < FLIP_FROM:
        return {}, []
    found, chosen, reasons = Symmetries(dataset), dict[str, Any](), []
    if found.has_handedness:
        reasons.append("Left and right differ in these images, so none is flipped.")
    elif not found.can_test_mirrors:
        reasons.append("Some classes have too few images to show whether left and right differ, so none is flipped.")
    else:
        chosen["flip"] = True
    passes = epochs / max(len(dataset.train) / FEW_IMAGES, 1) ** 0.25
    if passes < CROP_FROM:
        return chosen, reasons
    if epochs < ALIGNED_CROP_FROM and found.is_aligned:
        reasons.append("The images are aligned, so shifting them would pay only in a longer run.")
    elif found.position_decides:
        reasons.append("The class depends on position, so no image is shifted.")
    elif not found.can_test_shifts:
        reasons.append("There are too few images to show whether position matters, so none is shifted.")
    else:
        chosen["crop"] = "pad"
        if passes >= MIXING_FROM and may_mix and not found.is_aligned:
            chosen |= MIXING
    return chosen, reasons


def with_augmentation(study: Study, dataset: Dataset, stored: Iterable[TrialRecord] = ()) -> Study:
    """A run's `stored` trials settle the choice, so that a longer arm can be added and compared with them."""
    levels = {study.spec.train.augment, *(level for _, level in study.values_of("train.augment"))}
    if "auto" not in levels:
        return study
    if own := [key for key in AUGMENTATION_KEYS if study.sets(f"train.{key}")]:
        chosen: dict[str, Any] = {"augment": "none"}
        is_asked_for = any(level == "auto" for _, level in study.values_of("train.augment"))
        if is_asked_for or _longest(study) >= FLIP_FROM:
            notify(f"`train.augment: auto` adds nothing, as the study sets train.{own[0]}.")
    elif earlier := [record.train for record in stored if record.has_result and record.train["augment"] == "auto"]:
        chosen = {key: earlier[0][key] for key in AUGMENTATION_KEYS}
        notify(f"The augmentation is that of the run's trials: {_in_words(chosen)}.")
    else:
        epochs = _longest(study)
        may_mix = all(loss == "cross_entropy" for _, loss in study.values_of("train.loss"))  # theirs may need labels
        chosen, reasons = automatic_augmentation(dataset, epochs, may_mix)
        extent = f"{counted(epochs, 'epoch')} of {counted(len(dataset.train), 'image')}"
        notify(" ".join([f"For {extent}, `train.augment: auto` chose {_in_words(chosen)}.", *reasons]))
    train = study.spec.train.model_copy(update=chosen if study.spec.train.augment == "auto" else {})
    return replace(study, spec=study.spec.model_copy(update={"train": train}), auto_augment=chosen)


def _longest(study: Study) -> int:
    others = [epochs for place, epochs in study.values_of(LENGTH) if place != LENGTH]
    is_factor = any(factor.key == LENGTH for factor in study.space.factors)  # then none has the section's own length
    return max(others if is_factor else [*others, study.spec.train.epochs])


def _in_words(chosen: dict[str, Any]) -> str:
    settings = [f"{key}: {str(value).lower()}" for key, value in chosen.items() if value and value != "none"]
    return ", ".join(settings) or "none"
