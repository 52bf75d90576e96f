"""Parquet in the Hugging Face layout. Its images are unpacked once, and are then files like any others."""

import json
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ablate.data.images.file_index import cache_folder, hashed_name, stamp
from ablate.data.names import name_key, tidy, unique_names
from ablate.data.sources.parquet_shards import files_by_split, require_one_whole_split
from ablate.data.sources.source import Notify, Source, SourcePerSplit
from ablate.data.sources.tables.columns import NoLabelColumn
from ablate.data.sources.tables.label_file import LabelFile
from ablate.data.sources.tables.text_table import LABEL_HEADERS, PATH_HEADERS, TextTable
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec

BATCH_ROWS = 64
LISTING = "listing.json"  # of an unpacked file: each image's own name and size


class _ParquetSplits(SourcePerSplit):
    def test_files(self) -> list[str]:
        """None, as finding them would unpack the test split."""
        return []


def open_parquet(root: Path, files: list[Path], spec: DataSpec, notify: Notify) -> Source:
    relative: list[PurePath] = [file.relative_to(root) for file in files]
    splits = files_by_split(relative, spec)
    if len(files) == 1 or set(splits) == {None}:
        # Shards differ in their numbers alone. Other files may be splits under names such as holdout.
        if len({"".join(filter(str.isalpha, str(file).split("-")[0])) for file in relative}) > 1:
            names = listed(relative)
            raise InputError(f"which of {names} in {root} is for training? Give one, or name them train, val and test")
        splits = {"train": relative}
    if "train" not in splits:
        raise InputError(f"{spec.source} has no Parquet file with train in its name: {listed(files)}")
    if unused := splits.pop(None, None):
        notify(f"Not using {listed(unused)}: only train, val and test are read.")
    open_split = partial(_open_split, root, spec, notify)
    return _ParquetSplits({split: partial(open_split, split, shards) for split, shards in splits.items() if split})


def _open_split(root: Path, spec: DataSpec, notify: Notify, split: str, files: list[PurePath]) -> Source | None:
    require_one_whole_split(files, split, spec)
    tables, numeric = zip(*(_read(root / file, spec, notify) for file in files), strict=True)
    first, *others = tables
    if odd := next((table for table in others if table.header != first.header), None):
        raise InputError(
            f"{odd.path} has the columns {listed(odd.header)}, and {first.path} has {listed(first.header)}"
        )
    rows = [row for table in tables for row in table.rows]
    for column in numeric[0]:  # over all shards, as one may hold a single class
        # As in a ClassLabel, -1 marks a missing label, unless it is one of a pair of classes.
        if len({row[column] for row in rows} - {""}) != 2:
            for row in rows:
                row[column] = "" if row[column] in ("-1", "-1.0") else row[column]
    names = [name for table in tables for name in table.image_names]
    path = first.path.with_name(f"{first.path.name} and the files after it") if others else first.path
    try:
        return LabelFile(replace(first, path=path, rows=rows, image_names=names), spec, notify, split)
    except NoLabelColumn:
        if split != "test":
            raise
        return None


def _read(file: Path, spec: DataSpec, notify: Notify) -> tuple[TextTable, list[int]]:
    """Also the positions of the columns that hold plain numbers."""
    try:
        with pq.ParquetFile(file) as parquet:
            schema = parquet.schema_arrow
            image = _image_column(file, schema, spec)
            _refuse_lists(file, schema, image, spec)
            header = [each.name for each in schema if not pa.types.is_nested(each.type) and not _is_image(each.type)]
            arrow, classes = parquet.read(header), _class_names(schema)
            columns = [_as_text(arrow[name].to_pylist(), classes.get(name), file) for name in header]
            declared = [at for at, name in enumerate(header) if name in classes]
            numeric = [at for at, kind in enumerate(arrow.schema.types) if _is_number(kind) and at not in declared]
            names: list[str] = []
            if image:
                paths, names = _unpacked(file, parquet, image, notify)
                header, columns = [*header, image], [*columns, paths]
    except (pa.ArrowException, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if getattr(error, "filename", None) else error
        raise InputError(f"cannot read {file} as Parquet: {cause}") from error
    rows = list(map(list, zip(*columns, strict=True)))
    last = len(header) - 1 if image else None
    return TextTable(file, header, rows, image_column=last, image_names=names, class_columns=declared), numeric


def _is_number(kind: Any) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _is_image(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _image_column(file: Path, schema: Any, spec: DataSpec) -> str | None:
    """None in a file that only names its images."""
    images = [each.name for each in schema if _is_image(each.type)]
    if spec.columns.path:
        return next((name for name in images if name_key(name) == name_key(spec.columns.path)), None)
    named = [name for name in images if name_key(name) in PATH_HEADERS]
    if len(images) > 1 and len(named) != 1:
        raise InputError(
            f"{file}: which column holds the images? It could be: {listed(images)}. "
            f"Say which under `data`, as in `columns: {{path: {images[0]}}}`"
        )
    return next(iter(named or images), None)


def _refuse_lists(file: Path, schema: Any, image: str | None, spec: DataSpec) -> None:
    """Where the images or the labels are lists, which would otherwise pass for absent."""
    for names, settled, cause in (
        (PATH_HEADERS, image or spec.columns.path, "pixels are read only from encoded images; save arrays as an .npz"),
        ((*LABEL_HEADERS, "labels"), spec.columns.label, "multi-label data is not supported"),
    ):
        found = [each for each in schema if name_key(each.name) in names]
        if found and not settled and all(pa.types.is_nested(each.type) for each in found):
            raise InputError(f"{file}: the column {found[0].name} holds {found[0].type}; {cause}")


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Of each ClassLabel column, from the metadata that the `datasets` library writes."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        named = {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}
    except (TypeError, KeyError, ValueError):
        return {}
    return {name: unique_names(names) for name, names in named.items()}


def _as_text(values: list[Any], classes: list[str] | None, file: Path) -> list[str]:
    if classes is None or any(isinstance(value, str) for value in values):
        return ["" if value is None else tidy(str(value)) for value in values]
    if (most := max((value or 0 for value in values), default=0)) >= len(classes):
        raise InputError(f"{file} holds the label {most}, and names only {len(classes)} classes")
    return ["" if value is None or value < 0 else classes[int(value)] for value in values]


def _unpacked(file: Path, parquet: Any, column: str, notify: Notify) -> tuple[list[str], list[str]]:
    """The path of each row's image in the cache folder, or "" if it has none, and the name that it had."""
    home = cache_folder() / "parquet" / hashed_name(str(file.resolve()), column)
    folder = home / hashed_name(stamp(file)) / file.name
    if (listing := _listing(folder)) is None:
        notify(f"Unpacking the images of {file} to {home}")
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home, prefix=".") as scratch:
            listing = _unpack(parquet, column, Path(scratch))
            folder.mkdir(parents=True, exist_ok=True)
            # A file at a time and the listing last, so that a launch beside this one never loses what it is reading.
            for name in [*(_file_name(row) for row, (_, size) in enumerate(listing) if size >= 0), LISTING]:
                Path(scratch, name).replace(folder / name)
        for earlier in home.glob("[!.]*"):
            if earlier != folder.parent:
                shutil.rmtree(earlier, ignore_errors=True)
    # A row without bytes names a file beside the Parquet file.
    paths = [f"{folder}/{_file_name(row)}" if size >= 0 else name for row, (name, size) in enumerate(listing)]
    return paths, [tidy(name) for name, _ in listing]


def _file_name(row: int) -> str:
    return f"row-{row}"


def _listing(folder: Path) -> list[tuple[str, int]] | None:
    """None unless every image is there in full."""
    try:
        listing = json.loads((folder / LISTING).read_bytes())
        whole = all(size < 0 or stamp(folder / _file_name(row))[0] == size for row, (_, size) in enumerate(listing))
    except (OSError, ValueError, TypeError):
        return None
    return listing if whole else None


def _unpack(parquet: Any, column: str, folder: Path) -> list[tuple[str, int]]:
    listing: list[tuple[str, int]] = []
    for batch in parquet.iter_batches(BATCH_ROWS, columns=[column]):
        for cell in batch.column(0).to_pylist():
            content, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
            size = -1 if content is None else (folder / _file_name(len(listing))).write_bytes(content)
            listing.append((name or "", size))
    (folder / LISTING).write_text(json.dumps(listing))
    return listing
