"""Labels that may not be classes: several tags in one cell, or a measurement. The user is asked about them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from ablate.data.names import is_blank, words
from ablate.formatting import listed

IF_CLASSES = "If each value is a class, add `labels: classes` under `data`"
BETWEEN_TAGS = re.compile(r"""(?:\band\b|[\s,;:|+/&\[\](){}'"])+""")
COMBINED_SHARE = 0.1  # of the classes; a long list of names holds a tiger, a shark and a tiger shark by chance
NUMBER = re.compile(r"([-+]?\d*[.,]?\d+(?:e[-+]?\d+)?) ?([a-z%]*)", re.IGNORECASE)  # and its unit
FEW_VALUES = 10  # so many numbers may be grades, under any header
OLDEST = 120
QUANTITY = re.compile(
    r"(bone|real|apparent)?ages?|years?|months?|days?|weight|height|length|width|size|area|volume|mass|bmi|price|count|"
    r"score|rating|angle|speed|distance|depth|temperature|percent(age)?"
)
NAMES_CLASSES = {"id", "class", "classid", "category", "group", "bin", "code", "index", "idx", "species"}


def why_no_classes(labels: Sequence[str], header: str) -> str | None:
    """`labels` has one entry for each image."""
    counts = Counter(label for label in labels if not is_blank(label))
    return _measurements(counts, header) or _tags(counts)


def _measurements(counts: Counter[str], header: str) -> str | None:
    named = set(words(header))
    numbers = list(filter(None, map(NUMBER.fullmatch, counts)))
    units = {match[2].lower() for match in numbers}
    quantity = not named & NAMES_CLASSES and any(map(QUANTITY.fullmatch, named | units))
    found = [match for match in numbers if quantity or not match[2]]
    if len(found) <= max(FEW_VALUES, 0.9 * len(counts)):  # a few may say "unknown" or "90+"
        return None
    values = sorted(float(match[1].replace(",", ".")) for match in found)
    low, high = values[0], values[-1]
    if all(value.is_integer() for value in values) and not quantity:
        # Class numbers count from 0 or 1, or are codes that each have their share of the images.
        span = high - low + 1
        counted_up = low in (0, 1) and span <= 2 * len(values)
        like_ages = low > 1 and high <= OLDEST and span <= 2 * len(values)
        if named & NAMES_CLASSES or counted_up or not (like_ages or 2 * len(values) > counts.total()):
            return None
    return (
        f"{len(values):,} different numbers from {low:g} to {high:g}, which look like measurements. Regression is not "
        "supported: put them into a few ranges"
    )


def _tags(names: Collection[str]) -> str | None:
    tags = {name: tuple(filter(None, BETWEEN_TAGS.split(name.casefold()))) for name in names}
    known, unordered = set(tags.values()), {tuple(sorted(each)) for each in tags.values()}

    def is_list(each: tuple[str, ...]) -> bool:
        """Of other labels; or, where few tags stand alone, it is a label still without either of two of its tags."""
        shorter = {tuple(sorted(each[:at] + each[at + 1 :])) for at in range(len(each))}
        has_halves = any({each[:at], each[at:]} <= known for at in range(1, len(each)))
        return has_halves or all((tag,) in known for tag in each) or len(shorter & unordered) > 1

    combined = [name for name, each in tags.items() if len(set(each)) > 1 and is_list(each)]
    # A hyphen or an underscore also joins a name's words, as in north-east; but not in both orders.
    for name in names:
        parts = re.split("([-_])", name)
        if len(set(parts)) == len(parts) == 3 and all(each in names for each in (*parts[::2], "".join(parts[::-1]))):
            combined.append(name)
    if not combined or len(combined) < COMBINED_SHARE * len(names):
        return None
    return (
        f"lists of tags, such as {listed(map(repr, combined), 3)}; multi-label data is not supported. "
        "Give each image one label"
    )
