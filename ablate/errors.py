"""The errors that users see. Each carries its exit status."""

import difflib
from collections.abc import Iterable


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


class Interrupted(BaseException):
    """A signal ended the run. It is no KeyboardInterrupt, which Typer would always turn into status 130."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or else all of them."""
    names = list(known)
    if close := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"did you mean {close[0]}?"
    return f"expected one of: {', '.join(names)}" if names else "none is available"
