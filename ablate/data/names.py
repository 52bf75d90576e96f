"""The names that users give files, headers, classes and splits, in forms that can be compared."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def tidy(name: str) -> str:
    """A name as valid, composed Unicode: macOS stores é as e and an accent, and old archives hold stray bytes."""
    if name.isascii():
        return name.strip()
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text).strip()


def words(name: str) -> list[str]:
    """`PatientID`, `patient_id` and `Patient id 2` all give patient and id."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def name_key(name: str) -> str:
    """A header in lower case, without spaces or punctuation."""
    return "".join(filter(str.isalnum, name.lower()))


def split_in(name: str) -> str | None:
    """The one split that a name such as `train_images` or `val-00001.parquet` mentions."""
    found = {SPLIT_NAMES.get(word.removesuffix("set")) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def plain_cell(cell: str) -> str:
    """pandas and spreadsheets write 3 as 3.0 once its column has had a gap."""
    return match[1] if (match := re.fullmatch(r"(\d+)[.,]0{1,2}", cell)) else " ".join(cell.split())


def unique_names(names: Sequence[object]) -> list[str]:
    """Two classes of one name, as ImageNet's two cranes are, stay two."""
    counts = Counter(texts := [tidy(str(name)) for name in names])
    return [text if counts[text] == 1 else f"{text} ({at})" for at, text in enumerate(texts)]


def is_blank(cell: str) -> bool:
    """Empty, a word for a missing value, or a spreadsheet's #N/A or #REF!."""
    return cell.lower() in ("", "na", "n/a", "nan", "null", "-", "?") or bool(re.fullmatch(r"#[A-Z/0]+[!?]?", cell))
