"""Labels that may be no classes: several tags in one cell, or a measurement. They are asked about."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from ablate.data.source import is_blank, some, words

IF_CLASSES = "If each value is a class, add `labels: classes` under `data`"
BETWEEN_TAGS = re.compile(r"""(?:\band\b|[\s,;|+/&\[\](){}'"])+""")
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
    quantity = not named & NAMES_CLASSES and any(map(QUANTITY.fullmatch, named))
    found = [match for label in counts if (match := NUMBER.fullmatch(label)) and (quantity or not match[2])]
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
    tags = {name: tuple(sorted(filter(None, BETWEEN_TAGS.split(name)))) for name in names}
    known = set(tags.values())
    combined = [name for name, each in tags.items() if len(set(each)) > 1 and all((tag,) in known for tag in each)]
    if len(combined) < COMBINED_SHARE * len(names) and len({tag for each in known for tag in each}) < len(known):
        # Where few tags stand alone, there are still more lists than tags, and most are another with one tag more.
        longer = [
            name for name, each in tags.items() if any(each[:at] + each[at + 1 :] in known for at in range(len(each)))
        ]
        combined = longer if 2 * len(longer) >= len(names) else []
    if not combined or len(combined) < COMBINED_SHARE * len(names):
        return None
    return (
        f"lists of tags, such as {some([repr(name) for name in combined], 3)}; multi-label data is not supported. "
        "Give each image one label"
    )
