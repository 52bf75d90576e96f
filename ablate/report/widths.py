"""Widths in a paper, for its figures and tables."""

import re

from ablate.errors import InputError
from ablate.study.values import NUMBER

# In inches. They are the narrowest of the common two-column styles, so nothing has to be scaled down.
COLUMN, PAGE = 3.03, 6.3
INCHES = {"in": 1, "cm": 1 / 2.54, "mm": 1 / 25.4, "pt": 1 / 72.27}


def inches(option: str, text: str) -> float:
    """A length such as `8.5cm`. A width can also be `column` or `page`."""
    named = {"column": COLUMN, "1": COLUMN, "page": PAGE, "2": PAGE} if option == "--width" else {}
    typed = text.strip().lower()
    match = re.fullmatch(rf"({NUMBER})\s*({'|'.join(INCHES)})", typed)
    length = float(match[1]) * INCHES[match[2]] if match else named.get(typed, 0)
    if not (2 if named else 1) <= length <= 20:
        least = "column, page, or a length from 2in" if named else "a length from 1in"
        raise InputError(f"{option} {text}: expected {least} to 20in, such as 8.5cm or 240pt")
    return length
