"""Which kind of source the `data` section names."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ablate.data.fashion_mnist_sample import SAMPLE
from ablate.data.names import split_in
from ablate.data.sources.folders.layout import open_folder
from ablate.data.sources.hub import download
from ablate.data.sources.named import FashionMnistSample, TorchvisionSource
from ablate.data.sources.npz import NpzFile
from ablate.data.sources.parquet import open_parquet
from ablate.data.sources.source import Notify, Source
from ablate.data.sources.tables.csv_reader import CSV_EXTENSIONS, csv_files_in, read_csv
from ablate.data.sources.tables.label_file import LabelFile
from ablate.data.sources.torch_datasets import UserDatasets, open_torch_datasets
from ablate.errors import InputError, suggest
from ablate.formatting import listed
from ablate.study.data import HUB_PREFIX, NAMED_SOURCES, DataSpec


def open_source(spec: DataSpec, notify: Notify, datasets: UserDatasets | None) -> AbstractContextManager[Source]:
    return nullcontext(_named_in(spec, notify)) if datasets is None else open_torch_datasets(datasets, spec)


def _named_in(spec: DataSpec, notify: Notify) -> Source:
    if spec.factory:
        raise InputError(f"data.factory: {spec.factory} has not been called, so there are no data sets to read")
    if spec.source == "fashion_mnist_sample":
        return FashionMnistSample(SAMPLE, spec, notify)
    if spec.source in NAMED_SOURCES:
        return TorchvisionSource(spec.source, Path(spec.root).expanduser(), notify)
    path = download(spec, notify) if spec.source.startswith(HUB_PREFIX) else Path(spec.source).absolute()
    if path.is_dir():
        return open_folder(path, spec, notify)
    if not path.is_file():
        raise InputError(f"data.source: there is no {path}. As a name: {suggest(path.name, NAMED_SOURCES)}")
    if path.suffix.lower() == ".npz":
        return NpzFile(path, spec, notify)
    if path.suffix.lower() == ".parquet":
        return open_parquet(path.parent, [path], spec, notify)
    if path.suffix.lower() in CSV_EXTENSIONS:
        others = [other.name for other in csv_files_in(path.parent) if split_in(other.stem) in ("val", "test")]
        if others and split_in(path.stem) == "train":
            notify(
                f"Not using {listed(others)}; to read a label file for each split, give their folder as data.source."
            )
        return LabelFile(read_csv(path, spec.columns), spec, notify)
    raise InputError(
        f"data.source: {path} is not a folder, an .npz, a .csv or a .parquet; "
        "unpack an archive, or save a sheet as 'CSV UTF-8'"
    )
