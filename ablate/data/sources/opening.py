"""Which kind of source the `data` section names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ablate.data.fashion_mnist_sample import SAMPLE
from ablate.data.sources.factory import FactoryResult
from ablate.data.sources.folder import open_folder
from ablate.data.sources.hub import download
from ablate.data.sources.named import ShippedImages, Torchvision
from ablate.data.sources.npz import Npz
from ablate.data.sources.parquet import open_parquet
from ablate.data.sources.source import Notify, Source, some, split_in
from ablate.data.sources.tables.csv_file import SHEET_EXTENSIONS, read_sheet, sheets_in
from ablate.data.sources.tables.label_file import LabelFile
from ablate.data.sources.torch_datasets import Given, GivenDatasets
from ablate.errors import InputError, suggest
from ablate.study.data import HUB_PREFIX, NAMED_SOURCES, DataSpec


@contextmanager
def open_source(spec: DataSpec, notify: Notify, given: Given | None) -> Iterator[Source]:
    if isinstance(given, FactoryResult):
        with given.home.entered():
            yield GivenDatasets(given.datasets, spec)
    else:
        yield _named_in(spec, notify) if given is None else GivenDatasets(given, spec)


def _named_in(spec: DataSpec, notify: Notify) -> Source:
    if spec.factory:
        raise InputError(f"data.factory: {spec.factory} has not been called, so there are no data sets to read")
    if spec.source == "fashion_mnist_sample":
        return ShippedImages(SAMPLE, spec)
    if spec.source in NAMED_SOURCES:
        return Torchvision(spec.source, Path(spec.root).expanduser(), notify)
    path = download(spec, notify) if spec.source.startswith(HUB_PREFIX) else Path(spec.source).absolute()
    if path.is_dir():
        return open_folder(path, spec, notify)
    if not path.is_file():
        raise InputError(f"data.source: there is no {path}. As a name: {suggest(path.name, NAMED_SOURCES)}")
    if path.suffix.lower() == ".npz":
        return Npz(path, spec)
    if path.suffix.lower() == ".parquet":
        return open_parquet(path.parent, [path], spec, notify)
    if path.suffix.lower() in SHEET_EXTENSIONS:
        others = [other.name for other in sheets_in(path.parent) if split_in(other.stem) in ("val", "test")]
        if others and split_in(path.stem) == "train":
            notify(f"Not using {some(others)}; to read a label file for each split, give their folder as data.source.")
        return LabelFile(read_sheet(path, spec.columns), spec, notify)
    raise InputError(
        f"data.source: {path} is not a folder, an .npz, a .csv or a .parquet; "
        "unpack an archive, or save a sheet as 'CSV UTF-8'"
    )
