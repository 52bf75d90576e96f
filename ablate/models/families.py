"""Which family a `model` section belongs to."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from ablate.errors import InvalidSettings
from ablate.models.family import Architecture, DataShape
from ablate.models.windowed.family import Windowed
from ablate.models.windowed.resolve import backbone_problems
from ablate.study.data import DataSpec
from ablate.study.model import ModelSpec
from ablate.study.problems import Problems, explain, validated
from ablate.study.study import Study


def resolve(model: ModelSpec, shape: DataShape) -> Architecture:
    """Raises InvalidSettings. The other two families are imported only here, as they load torch."""
    if model.timm:
        from ablate.models.timm import Timm

        return Timm.resolve(model, shape)
    if model.factory:
        from ablate.models.factory import Factory

        return Factory.resolve(model, shape)
    return Windowed.resolve(model, shape)


def file_problems(content: dict[str, Any], varied: set[str], found: Problems) -> Problems:
    """What is wrong with a study's model whatever its space does. The planner finds the rest, point by point."""
    return backbone_problems(content, varied, found)


def name_problems(study: Study) -> Problems:
    """A misspelt model is an error, and not a point for a search to leave out."""
    if not (named := study.values_of("model.timm")):
        return []
    from ablate.models.timm import name_problem

    return [(place, problem) for place, name in named if (problem := name_problem(name))]


def architecture_of(
    section: Mapping[str, Any], image_size: int | tuple[int, ...], channels: int, classes: int
) -> Architecture:
    """Validate and resolve a section that comes from Python and not from a study file."""
    try:
        size = DataSpec(image_size=image_size).size
    except ValidationError as error:
        raise InvalidSettings(explain(error, DataSpec)) from None
    model = validated(ModelSpec, dict(section) if isinstance(section, Mapping) else section, "model")
    if wrong := [name for name, count in (("channels", channels), ("classes", classes)) if count < 1]:
        raise InvalidSettings([(name, "must be at least 1") for name in wrong])
    return resolve(model, DataShape(size, channels, classes))
