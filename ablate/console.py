"""Messages go to stderr and results to stdout. Users' text is never read as markup."""

import re

from rich.console import Console

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Without the control characters that would drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def notify(text: str) -> None:
    messages.print(printable(text))


def show(text: str = "") -> None:
    results.print(printable(text))
