"""A CSV or Parquet file as a header and rows of text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ablate.errors import InputError
from ablate.formatting import listed

# Headers in lower case, without spaces or punctuation. Of several in one file, the one listed first is used.
PATH_HEADERS = (
    "path",
    "filepath",
    "imagepath",
    "imgpath",
    "filename",
    "file",
    "imagefile",
    "imagename",
    "image",
    "img",
)
LABEL_HEADERS = ("label", "class", "classname", "category", "target")
PROBLEMS_LISTED = 50


@dataclass(frozen=True)
class TextTable:
    path: Path
    header: list[str]  # the columns' numbers, from 1, in a file that has none
    rows: list[list[str]]  # each at least as long as the header
    # Of a CSV alone.
    lines: Sequence[int] = ()  # where each row starts
    delimiter: str = ""
    # Of Parquet alone.
    image_column: int | None = None  # it held the images, and now holds their paths
    image_names: Sequence[str] = ()  # the file name that each image had
    class_columns: list[int] = field(default_factory=list)  # those that declare their classes

    def column(self, at: int) -> list[str]:
        return [row[at] for row in self.rows]

    def place(self, row: int) -> str:
        return f"line {self.lines[row]}" if self.lines else f"row {row}"

    def refuse(self, problems: list[str]) -> None:
        if problems:
            raise InputError(f"{self.path}:\n  " + listed(problems, PROBLEMS_LISTED, "\n  "))
