"""Calling `data.factory`. Only the launching process does: workers get pixels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.errors import InputError, blamed_on
from ablate.study.data import GIVEN_IN_PYTHON
from ablate.study.study import Study
from ablate.usercode.local import LocalCode


@dataclass(frozen=True)
class FactoryResult:
    """What a factory returned. Its items must be read inside `home.entered()` too."""

    datasets: Any
    home: LocalCode


def factory_datasets(study: Study, given: Mapping[str, Any] | None = None) -> FactoryResult | Mapping[str, Any] | None:
    """A module is first looked for beside the study file. `given` are for a study whose data came from Python."""
    if not (reference := study.spec.data.factory):
        return None
    if reference == GIVEN_IN_PYTHON:
        if given is not None:
            return given
        raise InputError(
            "this run's data sets came from run_study(datasets=...); in Python pass them again as datasets=, or "
            "name a function that returns them, as in --set data.factory=my_data.py:make"
        )
    folder = (study.folder if study.folder.is_dir() else Path()).absolute()  # a run may have left its study behind
    code = LocalCode(reference, folder)
    try:
        with blamed_on("data.factory"), code.entered():
            return FactoryResult(code.load()(), code)
    except InputError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise InputError(f"{error}. Its relative paths start from {folder}") from error
        raise
