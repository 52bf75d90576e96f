"""Messages go to stderr and results to stdout. Users' text is never read as markup."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, Any

from rich.console import Console


class _ClosableStream:
    """A stream that carries on when its reader has gone, as with `| head`: that is no reason to end a study."""

    def __init__(self, stream: IO[str], ignored_errnos: tuple[int, ...]) -> None:
        self._stream, self._ignored_errnos = stream, ignored_errnos

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with self._forgiving():
            self._stream.write(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in self._ignored_errnos:
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())  # for other writers, and for the exit


class _Console(Console):
    def __init__(self, stderr: bool) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @property  # type: ignore[misc]
    def file(self) -> Any:
        # EIO is from a closed terminal. For results it could be a disk's, which must be heard of.
        return _ClosableStream(super().file, (errno.EPIPE, errno.EIO) if self.stderr else (errno.EPIPE,))


messages, results = _Console(stderr=True), _Console(stderr=False)
_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def printable(text: str) -> str:
    """Without the control characters that would drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def notify(text: str) -> None:
    if listener := _listener.get():
        listener(text)
    else:
        messages.print(printable(text))


@contextmanager
def diverted(listener: Callable[[str], None]) -> Iterator[None]:
    """Sends this thread's messages elsewhere: the user does not see a worker's own output."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def show(text: str = "") -> None:
    results.print(printable(text))
