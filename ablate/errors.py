"""The errors that users see. Each carries its exit status."""

import difflib
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import PurePath

from ablate.formatting import listed

MOST_LISTED = 60
PACKAGE = PurePath(__file__).parent
MODEL_LIBRARY = re.compile(r"-packages[/\\](?!(torch|triton|numpy|ablate)\b)")  # in a file's path, such as timm's


class AblateError(Exception):
    """A failure whose message says all that the user needs, so the command line shows no traceback."""

    exit_status = 1


class InputError(AblateError, ValueError):
    """Bad input, found before anything starts."""

    exit_status = 2


class InvalidSettings(InputError):
    """Settings that describe no model or recipe. `problems` pairs each dotted key with what is wrong there."""

    def __init__(self, problems: list[tuple[str, str]]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(f"{key}: {message}" for key, message in self.problems)


class RunFailed(AblateError):
    """A study started and could not give a result."""


class StorageError(RunFailed):
    """The storage is full or out of reach. No trial is to blame, and none could go on."""


class Interrupted(BaseException):
    """A signal ended the run. It is no KeyboardInterrupt, which Typer would always turn into status 130."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


def closest(word: object, known: Iterable[str]) -> str | None:
    """The name that `word` misspells, shortens or spells out, if there is one."""
    names, text = {name.lower(): name for name in known}, str(word).lower()
    alike = difflib.get_close_matches(text, names, n=1, cutoff=0.75)
    begun = [n for n in names if min(len(n), len(text)) > 2 and (n.startswith(text) or text.startswith(n))]
    close = alike or sorted(begun, key=lambda name: abs(len(name) - len(text)))
    return names[close[0]] if close else None


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: a known one that is close, or else all of them."""
    names = list(known)
    if close := closest(word, names):
        return f"did you mean {close}?"
    return f"expected one of: {listed(names, MOST_LISTED)}" if names else "none is available"


def is_users(file: str) -> bool:
    """Whether a source file is neither Python's, nor an installed library's, nor ours."""
    path = PurePath(file)
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or file.startswith(("<frozen", "<string"))
    return not (installed or path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(PACKAGE))


def users_line(error: BaseException | None = None, *, quoted: bool = True) -> str:
    """As in ` (nets.py, line 7: x = x.view(-1))`: the last line of the user's that led to `error`, or else to here.

    Failing that it is a library's, and failing that empty. Without `quoted`, the code itself is left out.
    """
    if error:
        frames = list(traceback.extract_tb(error.__traceback__))
    else:  # the program that called us is the user's too, and is not to blame
        frames = list(dropwhile(lambda f: not PurePath(f.filename).is_relative_to(PACKAGE), traceback.extract_stack()))
    own = [frame for frame in frames if is_users(frame.filename)]
    if not (blamed := own or [frame for frame in frames if MODEL_LIBRARY.search(frame.filename)]):
        return ""
    frame, file = blamed[-1], PurePath(blamed[-1].filename)
    name = f"{file.parent.name}/{file.name}" if file.name == "__init__.py" else file.name
    code = f": {frame.line}" if quoted and frame.line else ""
    return f" ({name}, line {frame.lineno}{code})"


def cause_of(error: BaseException) -> str:
    """An error from code that is not ours, on one line, with the line of the user's that led to it."""
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return f"{kind}{' '.join(str(error).split())[:500]}{users_line(error)}"


@contextmanager
def blamed_on(subject: str) -> Iterator[None]:
    """Whatever the user's code raises inside becomes an InputError about `subject`, with their line."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a script may parse our arguments, and exit
        raise InputError(f"{subject}: {cause_of(error)}") from error
