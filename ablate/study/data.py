"""The `data` section."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from ablate.registry import METRICS, spelt_as
from ablate.study.values import (
    Quantity,
    Reference,
    Section,
    Seed,
    Size,
    checked_by,
    of_type,
    one_or_list,
    real,
    whole,
    word,
)
from ablate.usercode.references import is_reference

MAX_IMAGE_SIZE = 4096
MAX_FOLDS = MAX_TESTS = 20
# A test set's name heads a column of a table, and begins others, as in `noisy_mean` and `noisy_drop_low`.
TAKEN_NAMES = re.compile(
    r"train(ing)?|val(id(ation)?)?|test(ing)?|score|latency|confirm|arm|verdict"
    r"|(.*_)?(difference|pooled|flops_to_match|trend_.*)",
    re.IGNORECASE,
)
HUB_PREFIX = "hf://"
GIVEN_IN_PYTHON = "run_study:datasets"  # stands for `factory` where a program hands its data sets over
NAMED_SOURCES = {
    "fashion_mnist_sample": "10,000 training, 2,000 validation and 2,000 test images; ships with ablate.",
    "fashion_mnist": "All of Fashion-MNIST, through torchvision.",
    "mnist": "MNIST, through torchvision.",
    "cifar10": "CIFAR-10, through torchvision.",
    "cifar100": "CIFAR-100, through torchvision.",
}
OWN_SOURCES = {
    "FOLDER": "Class folders, label files with their images, or Parquet files; with or without splits.",
    "FILE.csv": "Paths or ids, and labels; perhaps splits and groups.",
    "FILE.npz": "MedMNIST's layout.",
    "FILE.parquet": "Hugging Face's layout.",
    "hf://OWNER/NAME": "The Parquet files of a data set on the Hugging Face hub.",
    "FILE.py:NAME": "As data.factory: a function that returns PyTorch Datasets by split.",
}


def _sides(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+)\s*[x×]\s*(\d+)", value)):
        if match[1] != match[2]:
            raise ValueError(f"{value!r} could put the height or the width first; write [height, width]")
        return match[1]
    return value


ImageSize = Annotated[int | tuple[int, ...], of_type(one_or_list(whole(1, MAX_IMAGE_SIZE), 2)), BeforeValidator(_sides)]


def as_size(sides: int | tuple[int, ...]) -> Size:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[-1])


def _column_name(value: Any) -> Any:
    """YAML reads a column's number as an integer, and `false` as a truth value."""
    if value is False:
        return "none"
    return str(value) if type(value) is int else value


def _pixel_range(value: Any) -> Any:
    if isinstance(value, str) and (name := spelt_as(value, ("auto", "full"))):
        return name
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"expected auto, full or [black, white], not {value!r}")
    black, white = map(TypeAdapter(real()).validate_python, value)
    if black >= white:
        raise ValueError(f"expected [black, white] with the lower value first, not {list(value)}")
    return black, white


def _test_names(tests: dict[str, str]) -> dict[str, str]:
    if len(tests) > MAX_TESTS:
        raise ValueError(f"expected at most {MAX_TESTS} test sets, not {len(tests)}")
    for name, origin in tests.items():
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,29}", name):
            raise ValueError(f"{name!r} cannot name a test set; use a letter, then up to 29 letters, digits or _")
        if TAKEN_NAMES.fullmatch(name) or name.lower() in METRICS or name in (f"{other}_drop" for other in tests):
            raise ValueError(f"{name!r} already names a split or a column of the table; give the test set another name")
        if not origin.strip() or origin.endswith(".py"):
            raise ValueError(f"{name}: expected a source, or a function as in {origin.strip() or 'shifts.py'}:{name}")
    return tests


def names_a_function(origin: str) -> bool:
    """Of a value of `data.tests`, which is otherwise a source."""
    return is_reference(origin)


ColumnName = Annotated[str, Field(min_length=1), BeforeValidator(_column_name, json_schema_input_type=str | int)]
RangeWord = Annotated[str, Field(json_schema_extra={"enum": ["auto", "full"]})]
Patterns = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]),
    AfterValidator(lambda patterns: tuple(pattern.strip("/") for pattern in patterns)),
]


class ColumnsSpec(Section):
    path: ColumnName | None = None
    """The column of paths, file names or ids; in Parquet or a `Dataset`, of images. Give its header or number."""
    label: Annotated[str | tuple[str, ...], of_type(one_or_list(ColumnName, 100_000))] | None = None
    """The column of labels, or a list of one-hot columns."""
    split: ColumnName | None = None
    """The column that says `train`, `val` or `test` for each row. With `none`, no column is read that way."""
    train: ColumnName | None = None
    """A true/false column that marks the training rows."""
    val: ColumnName | None = None
    """A true/false column that marks the validation rows."""
    test: ColumnName | None = None
    """A true/false column that marks the test rows."""


class DataSpec(Section):
    source: str = Field("fashion_mnist_sample", min_length=1)
    """A named source, a folder, an `.npz`, a label file, Parquet or `hf://owner/name`. Relative to the study file."""
    factory: Reference | None = None
    """In place of `source`: `file.py:name` or `package.module:name`, which returns PyTorch `Dataset`s by split."""
    columns: ColumnsSpec = ColumnsSpec()
    """Which columns of a label file hold what, where its headers and contents do not say."""
    images: str | None = Field(None, min_length=1)
    """The folder of the images that a label file names. For class folders, the one sub-folder of each to read."""
    exclude: Patterns = ()
    """Names of files and folders to leave out of a folder. `*` stands for any text."""
    group: ColumnName = "auto"
    """Images with the same value in this column stay in one split. `auto` looks for a column such as `patient_id`;
    `folder` groups by the folder that each file is in, and `none` turns grouping off."""
    group_paths: Annotated[str, of_type(word("any", "all"))] = "any"
    """Whether a name such as `patient_12` counts as a group if `any` of a split's paths has one, or only if
    `all` do."""
    duplicates: Annotated[str, of_type(word("near", "exact"))] = "near"
    """Which copies of a training image are dropped from validation and test: also those at another size or JPEG
    quality (`near`), or only those with the same pixels (`exact`)."""
    labels: Annotated[str, of_type(word("checked", "classes"))] = "checked"
    """`checked` rejects labels that look like lists of tags or like measurements. With `classes`, each is a class."""
    parquet_splits: Annotated[str, of_type(word("checked", "pooled"))] = "checked"
    """`pooled` goes by a Parquet file's name before its folder's, and joins all that mention the same split."""
    hub_splits: bool = True
    """In Parquet, `dev` and `eval` also name splits."""
    shards: Annotated[str, of_type(word("all", "any"))] = "all"
    """`all` rejects a Parquet split that lacks some of its numbered files. `any` reads those that are there."""
    layout: Annotated[str, of_type(word("checked", "literal"))] = "checked"
    """`checked` rejects an ambiguous folder layout. `literal` takes folders, labels and splits as named."""
    root: str = "~/.cache/ablate/data"
    """Where torchvision's data sets are looked for and downloaded to."""
    image_size: ImageSize = 32
    """The side in pixels, or `[height, width]`. At most 4,096."""
    fit: Annotated[str, of_type(word("stretch", "pad", "crop"))] = "stretch"
    """How an image of another shape is fitted to `image_size`: `stretch`, `pad` with black, or `crop` to its centre."""
    eval_crop: Annotated[float, of_type(real(ge=0.25, le=1))] = 1.0
    """The central share of each side that validation and test images keep. ImageNet's is 0.875, with `fit: crop`."""
    crop_from: Annotated[str, of_type(word("original", "copy"))] = "original"
    """What `train.crop: resized` crops: each `original`, as ImageNet's recipe does, or its `copy` at `image_size`,
    which is faster and has less detail."""
    pixel_range: Annotated[Any, checked_by(_pixel_range, RangeWord | tuple[float, float])] = "auto"
    """The pixel values of `[black, white]` in images of over 8 bits. `auto` is the training split's range, and `full`
    is 0 to 65,535, or 0 to 1 for floats."""
    channels: Annotated[int, of_type(whole(1, 3))] | None = None
    """1 or 3. By default 1 if every image is greyscale, and 3 otherwise."""
    val_fraction: Annotated[float, of_type(real(gt=0, lt=1))] = 0.1
    """The share of the training images held out where the source has no validation split."""
    folds: Annotated[int, of_type(whole(2, MAX_FOLDS))] | None = None
    """Cross-validate on this many grouped, stratified folds of the training and validation images together."""
    test_fraction: Annotated[float, of_type(real(gt=0, lt=1))] | None = None
    """The share of the training images held out as a test split, for a source that has none."""
    tests: Annotated[dict[str, str], AfterValidator(_test_names)] = Field({})
    """More test sets for `ablate confirm`, by name: a source, or `file.py:name`, which changes each test image."""
    fraction: Annotated[float, of_type(real(gt=0, le=1))] = 1.0
    """Train on this stratified share of the training split."""
    train_on_val: bool = False
    """Train on the validation split too, as `ablate retrain --all-data` does. Only for a study of one model."""
    seed: Seed = 0
    """The seed for held-out splits, folds and `fraction`. Trials' seeds never change the split."""
    cache_bytes: Quantity = 2_000_000_000
    """Image files that decode to more bytes than this are streamed from disk."""

    @field_validator("channels")
    @classmethod
    def _grey_or_rgb(cls, channels: int | None) -> int | None:
        if channels == 2:
            raise ValueError("expected 1 (greyscale) or 3 (RGB)")
        return channels

    @model_validator(mode="after")
    def _one_origin(self) -> "DataSpec":
        # By value, as a filled-in study file holds both keys.
        if self.factory and self.source != DataSpec.model_fields["source"].default:
            raise ValueError("give `source` or `factory`, not both")
        return self

    @model_validator(mode="after")
    def _one_way_to_split(self) -> "DataSpec":
        if self.folds and self.train_on_val:
            raise ValueError("`folds` validates on every image, and `train_on_val` on none; give one of them")
        if self.folds and self.val_fraction != DataSpec.model_fields["val_fraction"].default:
            raise ValueError("`folds` takes the place of one validation split, so remove `val_fraction`")
        return self

    @property
    def checks_layout(self) -> bool:
        """Whether ambiguous folders, labels and splits are asked about, and not taken as named."""
        return self.layout == "checked"

    @property
    def orders_by_class(self) -> bool:
        """Whether a label file's images are put in order of class, and not of path alone. It decides the splits."""
        return self.layout == "checked"

    @property
    def size(self) -> Size:
        return as_size(self.image_size)

    @property
    def origin(self) -> str:
        return "run_study(datasets=...)" if self.factory == GIVEN_IN_PYTHON else self.factory or self.source
