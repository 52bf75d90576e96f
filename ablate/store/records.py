"""What a run folder says. docs/run-folder.md describes the same fields for readers of the files."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

FORMAT_VERSION = 2

Status = Literal["running", "paused", "complete", "stopped", "diverged", "failed"]
Phase = Literal["main", "tune", "confirm"]
Scores = dict[str, float]  # by metric, from 0 to 1


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Scored(Stored):
    scores: Scores = {}  # on validation

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy(self) -> float | None:
        """Top-1 also stands on its own, for those who read the files."""
        return self.scores.get("accuracy")


class Epoch(Scored):
    epoch: int  # from 1
    loss: float  # mean training loss
    seconds: float


class Signature(Stored):
    """What a network computes, in a few numbers. See `training.signature`."""

    tensors: str  # a hash of the weights' names and shapes
    sketches: dict[str, list[float]]
    double: bool  # False if it could only be taken in single precision


class TrialRecord(Scored):
    """Its `scores` are those of the last epoch, and empty unless it is complete or stopped."""

    format_version: int = FORMAT_VERSION
    trial: int
    phase: Phase = "main"  # `tune` picks an arm's learning rate; `confirm` retrains on a fresh seed
    name: str
    status: Status = "running"
    reason: str | None = None  # why it stopped, diverged or failed
    key: str  # of the resolved model and recipe: trials that share it differ in seed alone
    function_key: str  # shared by trials that compute the same function, as with `pad` and `mask`
    seed: int
    fold: int | None = None  # with `data.folds`: the one that it is validated on, from 0
    dataset: str | None = None  # in a run of several data sets: its key in the manifest's `datasets`
    arm: str | None = None
    factors: dict[str, Any]  # dotted key -> the value that this trial took
    model: dict[str, Any]  # a study file's sections for this trial, defaults filled in
    train: dict[str, Any]
    traits: dict[str, str]  # this and `stages` are the model's `Description`
    stages: list[dict[str, Any]]
    flops: int
    params: int
    signature: Signature | None = None  # only where code that is not ablate's has a part in the network
    code: dict[str, str] | None = None  # there too: a hash of each function, class and constant of the user's in it
    curve: list[Epoch] = []
    test_scores: Scores = {}  # only in the confirm phase
    test_fingerprint: str | None = None
    other_test_scores: dict[str, Scores] = {}  # on `data.tests`, by each one's fingerprint
    files: dict[str, str | None] = {}  # SHA-256 of its `weights` and `predictions`; None where it was not taken
    device: str | None = None
    finished: float | None = None  # Unix time
    folds: list["TrialRecord"] = Field([], exclude=True)  # of a record that `store.folds` has joined

    @property
    def identity(self) -> str:
        """What it computes. Unlike its number, this is the same in any run."""
        return f"{self.key}-{self.seed}" + ("" if self.fold is None else f"-fold{self.fold}")

    @property
    def parts(self) -> list["TrialRecord"]:
        """The stored records that it stands for: its folds, or else itself."""
        return self.folds or [self]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def test_accuracy(self) -> float | None:
        return self.test_scores.get("accuracy")

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for part in self.parts for epoch in part.curve)  # folds may have ended unevenly

    @property
    def ended(self) -> bool:
        return self.status not in ("running", "paused")

    @property
    def was_complete(self) -> bool:
        """Also while it is trained again, to replace a file that was lost."""
        return self.status == "complete" or bool(self.files)

    @property
    def has_result(self) -> bool:
        return bool(self.curve) or self.status == "diverged"


class Arm(Stored):
    """One arm of an ablation. Its trials are the records with its `key`, which two arms can share."""

    name: str
    baseline: bool
    factors: dict[str, Any]  # every factor of the study, the unchanged ones too
    key: str
    function_key: str
    flops: int
    params: int
    against: str | None = None  # the arm that it is compared with, if that is not the baseline
    variant: str | None = None  # with conditions: the named arm that it is, in each of them
    condition: dict[str, Any] = {}  # the level of each key of `space`. Arms come in the order of those levels.
    dataset: str | None = None  # as in its records
    seeds: int = 0  # asked for so far
    resized: dict[str, Any] = {}  # what `match` changed, by dotted key
    mismatch: float | None = None  # with `match`: its cost over the baseline's, minus 1
    tuned_lr: float | None = None  # with `tune`: the learning rate chosen
    rates_tried: list[float] = []
    pending: str | None = None  # with `tune`: why no rate is chosen yet. Until one is, the arm has no trials.


class Fold(Stored):
    fingerprint: str  # names the labels of its validation images
    train_images: int
    val_images: int
    mean: list[float]
    std: list[float]


class DataSummary(Stored):
    """With folds, the validation images are those of all folds, and the training images are the first fold's."""

    source: str
    fingerprint: str  # of the training and validation images, labels and preprocessing
    classes: list[str]
    channels: int
    image_size: tuple[int, int]
    mean: list[float]  # per channel, of pixels scaled to 0..1
    std: list[float]
    resize: str  # how an image of any size becomes `image_size` for evaluation
    fit: str = "crop"  # this and the next two say the same as values
    eval_crop: float = 1.0
    pixel_range: tuple[float, float] | None = None
    group: str | None = None  # the column whose values never span two splits
    streamed: bool = False
    train_images: int
    val_images: int
    val_counts: list[int] = []  # by class
    folds: list[Fold] = []

    def val_fingerprint(self, fold: int | None) -> str:
        return self.fingerprint if fold is None else self.folds[fold].fingerprint


class LaunchRecord(Stored):
    started: float  # Unix time
    versions: dict[str, str]
    device: str
    ray_dashboard: str | None = None


class Location(Stored):
    """Where a run folder lay, to tell a copy from the original."""

    path: str
    inode: int


class ScoredSplit(Stored):
    """All that a test score depends on, beyond its trial and the run's data."""

    images: str  # a hash of those that are scored, and of their labels
    fit: str
    source: str  # where they were last read
    seeds: dict[str, list[int]] = {}  # its `confirm_seeds`, while another test split is the study's


class Look(Stored):
    """A moment at which an ablation's verdicts could be read."""

    seeds: dict[str, int]  # by key, for the arms whose seeds had all ended
    max_seeds: int | None = None  # of `seeds: auto`
    test_fingerprint: str | None = None  # None on validation


class VouchedEdit(Stored):
    """Two values of a record's `code` that the user has declared to be one model."""

    was: dict[str, str]
    now: dict[str, str]


class DataPart(Stored):
    """The manifest's fields that hold for one data set alone."""

    settings: dict[str, Any]  # the study's `data` section
    data: DataSummary
    plain_images: bool
    test_fingerprint: str | None
    test_splits: dict[str, ScoredSplit]
    other_tests: dict[str, str]
    confirm_seeds: dict[str, list[int]]


class Manifest(Stored):
    """In a run of several data sets, the fields of `DataPart` are those of the first. `on` gives any other's."""

    format_version: int = FORMAT_VERSION
    name: str
    kind: Literal["search", "ablation"]
    id: str = ""  # names this run's folder on shared storage
    location: Location | None = None
    study: dict[str, Any]  # the study file as last launched, with defaults filled in
    study_as_given: dict[str, Any] = {}  # with `--set` and no defaults, as the run's copy may be edited; no `plugins`
    study_file: str | None = None  # None for a mapping
    study_folder: str = ""  # what relative paths in `model.weights` start from
    defaults: dict[str, Any]  # by dotted key, as they were when the run began
    metric: str
    factors: list[str]  # dotted keys
    data: DataSummary
    datasets: dict[str, DataPart] = {}  # all that conditions have had, those of today first; empty if none ever did
    plugins: dict[str, str] = {}  # name -> SHA-256 of its code
    factories: dict[str, str] = {}  # each value of `model.factory` -> its module, in plugins/ or installed
    helpers: dict[str, str] = {}  # SHA-256 of each file that plugins import, and of a factory's files
    weights: dict[str, str] = {}  # each value of `model.weights` or `train.teacher` -> its SHA-256
    vouched: list[VouchedEdit] = []
    plain_images: bool = False  # whether the user's `Dataset`s were seen to give their files' pixels unchanged
    arms: list[Arm] = []
    seeds: list[int] = []  # those that an ablation asks of any arm
    outside: list[int] = []  # trials that the study file no longer holds
    moved: dict[int, dict[str, Any]] = {}  # the factors of each trial that it holds under other values
    test_fingerprint: str | None = None  # of the study's test split. Confirmations on another are not shown.
    test_splits: dict[str, ScoredSplit] = {}  # by that fingerprint
    other_tests: dict[str, str] = {}  # the fingerprint of each of `data.tests`, by name
    looks: list[Look] = []  # before the last launch, oldest first
    confirm_seeds: dict[str, list[int]] = {}  # by key: those that the last confirmation of each model asked for
    timed_on: tuple[str, int, int] | None = None  # the device, batch size and threads of a search's latency
    launches: list[LaunchRecord] = []

    def on(self, dataset: str | None) -> "Manifest":
        """As if this data set of a record or an arm were the run's only one."""
        if not (part := self.datasets.get(dataset or "")):
            return self
        fields = dict(part)
        return self.model_copy(update={"study": self.study | {"data": fields.pop("settings")}, **fields})

    @property
    def data_part(self) -> DataPart:
        names = DataPart.model_fields.keys() - {"settings"}
        return DataPart(settings=self.study["data"], **{name: getattr(self, name) for name in names})

    @property
    def latency_runtime(self) -> str:
        return (self.study.get("search") or {}).get("latency_runtime", "torch")

    @property
    def trained_on_val(self) -> bool:
        return bool(self.study.get("data", {}).get("train_on_val"))


class Timing(Stored):
    median_ms: float  # per batch
    p95_ms: float
    images_per_second: float


class Latency(Stored):
    """What a search or `ablate latency` has timed under one set of conditions. Those of others are never mixed in."""

    format_version: int = FORMAT_VERSION
    device: str
    batch_size: int
    threads: int
    runtime: Literal["torch", "onnx"] = "torch"
    measured: float  # Unix time
    timings: dict[str, Timing]  # by the trials' `key`

    @property
    def conditions(self) -> tuple[tuple[str, int, int], str]:
        return self.timed_on, self.runtime

    @property
    def timed_on(self) -> tuple[str, int, int]:
        return self.device, self.batch_size, self.threads

    def with_timings(self, timings: dict[str, Timing], measured: float) -> "Latency":
        return self.model_copy(update={"timings": self.timings | timings, "measured": measured})
