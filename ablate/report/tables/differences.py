"""Every resolved setting in which an arm differs from its reference, also those that only follow from its changes."""

from typing import Any

from ablate.analysis.arms import ArmResult
from ablate.analysis.conditions import Namer
from ablate.analysis.trials import hashable
from ablate.formatting import setting, short_names
from ablate.study.reading import OPEN_SECTIONS, flatten

Settings = dict[str, Any]  # by dotted key


def resolved_settings(results: list[ArmResult]) -> dict[str, Settings]:
    """By name, for the arms that have a trial."""
    return {
        result.arm.name: dict(flatten({"model": record.model, "train": record.train}))
        | {key: value for key, value in result.arm.factors.items() if value is not None}
        for result in results
        for record in result.trials[:1]
    }


def _differing(own: Settings, other: Settings) -> list[str]:
    """The keys of another family of models do not apply, but an option that is left out does."""
    keys = [*own, *(key for key in other if key not in own and key.startswith(OPEN_SECTIONS))]
    return [key for key in keys if hashable(own.get(key)) != hashable(other.get(key))]


def differing_keys(settings: dict[str, Settings]) -> list[str]:
    """Those in which any two arms differ."""
    first = next(iter(settings.values()), {})
    return list(dict.fromkeys(key for own in settings.values() for key in _differing(own, first)))


def difference_note(result: ArmResult, settings: dict[str, Settings], namer: Namer) -> str:
    """The settings that the arm's name does not spell out."""
    if not result.reference or not {result.arm.name, result.reference.name} <= settings.keys():
        return ""
    own, other, parts = settings[result.arm.name], settings[result.reference.name], f", {result.arm.name},"
    names = short_names(list(result.arm.factors))
    spelt = [
        key for key, name in names.items() if f", {name}={setting(own.get(key))}," in parts and key not in namer.keys
    ]
    told = result.arm.resized if namer.keys else {}  # by a note for each size, which this one would repeat
    unsaid = short_names([key for key in _differing(own, other) if key not in spelt and key not in told])
    changes = [f"{name} = {_value(own.get(key))} (not {_value(other.get(key))})" for key, name in unsaid.items()]
    return (
        f"{'also ' if spelt else ''}differs from {namer.variant(result.reference)} in {', '.join(changes)}"
        if changes
        else ""
    )


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {setting(part)}" for name, part in value.items())
    return "unset" if value is None else setting(value)
