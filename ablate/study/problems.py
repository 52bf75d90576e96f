"""pydantic's errors, in words for the author of a study file."""

from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from ablate.errors import InvalidSettings, suggest

Problems = list[tuple[str, str]]  # dotted key, message
Spec = TypeVar("Spec", bound=BaseModel)


def section_type(parent: type[BaseModel], key: Any) -> type[BaseModel] | None:
    annotation = parent.model_fields[key].annotation if key in parent.model_fields else None
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _unknown_key(root: type[BaseModel], path: list[str]) -> str:
    section = root
    for key in path[:-1]:
        section = section_type(section, key) or section
    for name in root.model_fields:
        if (other := section_type(root, name)) and path[-1] in other.model_fields:
            return f"unknown key here; it belongs under `{name}`"
    return f"unknown key; {suggest(path[-1], section.model_fields)}"


def message_of(detail: Any) -> str:
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    value = detail["input"]
    if value is None:
        return "has no value"
    if isinstance(value, dict) and value.keys() & {"choice", "low", "high"}:
        return "expected a literal value; a choice or a range belongs under `space`"
    if detail["type"] in ("model_type", "dict_type"):
        return f"expected `key: value` entries, not {value!r:.60}"
    words = detail["msg"].replace("Input should", "must").replace("Tuple should", "the list must")
    return f"{words.partition(', unable')[0].replace(' after validation', '')} (got {value!r:.60})"


def explain(error: ValidationError, root: type[BaseModel], prefix: str = "") -> Problems:
    problems = []
    for detail in error.errors():
        # pydantic measures a list once its faulty items are dropped.
        if detail["type"] == "too_short" and len(detail["input"]) >= detail["ctx"]["min_length"]:
            continue
        path = [part for part in detail["loc"] if isinstance(part, str)]
        unknown = detail["type"] == "extra_forbidden"
        key = ".".join(filter(None, [prefix, *path]))
        problems.append((key, _unknown_key(root, path) if unknown else message_of(detail)))
    return list(dict.fromkeys(problems))


def validated(kind: type[Spec], section: Any, name: str) -> Spec:
    try:
        return kind.model_validate(section)
    except ValidationError as error:
        raise InvalidSettings(explain(error, kind, name)) from None
