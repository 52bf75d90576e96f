"""Calling `data.factory`. Only the launching process does: workers get pixels."""

import importlib
import runpy
import sys
import traceback
from pathlib import Path

from ablate.data.given import Given
from ablate.errors import InputError, suggest
from ablate.study.data import GIVEN_IN_PYTHON
from ablate.study.study import Study


def factory_datasets(study: Study) -> Given | None:
    """A module is first looked for beside the study file."""
    if not (reference := study.spec.data.factory):
        return None
    if reference == GIVEN_IN_PYTHON:
        raise InputError(
            "this run's data sets came from run_study(datasets=...); "
            "name a function that returns them, as in --set data.factory=my_data.py:make"
        )
    place, _, name = reference.rpartition(":")
    is_file = place.endswith(".py")
    home = str(Path(place).parent if is_file else study.folder)
    if home not in sys.path:  # for good, since a Dataset may import its helpers when an item is read
        sys.path.insert(0, home)
    try:
        names = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
        if not callable(factory := names.get(name)):
            functions = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
            raise InputError(f"{place} has no function {name!r}; {suggest(name, functions)}")
        return factory()
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(home)]
        where = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
        cause = error if isinstance(error, InputError) else f"{where}{type(error).__name__}: {error}"
        raise InputError(f"data.factory: {cause}") from error
