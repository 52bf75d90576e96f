"""What a run folder says. docs/run-folder.md describes the same fields for readers of the files."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1

Status = Literal["running", "complete", "stopped", "diverged", "failed"]
Phase = Literal["main", "tune", "confirm"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Epoch(Stored):
    epoch: int  # from 1
    loss: float  # mean training loss
    accuracy: float  # top-1 on validation, 0 to 1
    seconds: float


class StageSummary(Stored):
    """A resolved stage. A setting that its block ignores is None."""

    block: str
    depth: int
    width: int
    map_size: tuple[int, int]
    heads: int | None
    window: tuple[int, int] | None
    shift: str
    mlp_ratio: float | None


class TrialRecord(Stored):
    format_version: int = FORMAT_VERSION
    trial: int
    phase: Phase = "main"  # `tune` picks an arm's learning rate; `confirm` retrains on a fresh seed
    name: str
    status: Status = "running"
    reason: str | None = None  # why it stopped, diverged or failed
    key: str  # of the resolved model and recipe: trials that share it differ in seed alone
    function_key: str  # shared by trials that compute the same function, as with `pad` and `mask`
    seed: int
    arm: str | None = None
    factors: dict[str, Any]  # dotted key -> the value that this trial took
    model: dict[str, Any]  # a study file's sections for this trial, defaults filled in
    train: dict[str, Any]
    stages: list[StageSummary]
    flops: int
    params: int
    curve: list[Epoch] = []
    accuracy: float | None = None  # at the last epoch; None unless complete or stopped
    test_accuracy: float | None = None  # only in the confirm phase
    device: str | None = None
    finished: float | None = None  # Unix time

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.curve)


class Arm(Stored):
    """One arm of an ablation. Its trials are the records with its `key`, which two arms can share."""

    name: str
    baseline: bool
    factors: dict[str, Any]  # every factor of the study, the unchanged ones too
    key: str
    function_key: str
    flops: int
    params: int
    resized: dict[str, Any] = {}  # what `match` changed, by dotted key
    mismatch: float | None = None  # with `match`: its cost over the baseline's, minus 1
    tuned_lr: float | None = None  # with `tune`: the learning rate chosen


class DataSummary(Stored):
    source: str
    fingerprint: str  # of the training and validation images, labels and preprocessing
    classes: list[str]
    channels: int
    image_size: tuple[int, int]
    mean: list[float]  # per channel, of pixels scaled to 0..1
    std: list[float]
    resize: str  # how an image of any size becomes `image_size` for evaluation
    streamed: bool = False
    train_images: int
    val_images: int


class Launch(Stored):
    started: float  # Unix time
    versions: dict[str, str]
    device: str
    ray_dashboard: str | None = None


class Manifest(Stored):
    format_version: int = FORMAT_VERSION
    name: str
    kind: Literal["search", "ablation"]
    study: dict[str, Any]  # the study file with defaults filled in
    factors: list[str]  # dotted keys, of this launch and all earlier ones
    data: DataSummary
    plugins: dict[str, str] = {}  # name -> SHA-256 of its code
    weights: dict[str, str] = {}  # each value of `model.weights` -> SHA-256 of its file
    study_folder: str = ""  # what relative paths in `model.weights` start from
    id: str = ""  # names this run's folder on shared storage
    arms: list[Arm] = []
    seeds: list[int] = []  # the seeds of an ablation's comparison
    launches: list[Launch] = []


class Timing(Stored):
    median_ms: float  # per batch
    p95_ms: float
    images_per_second: float


class Latency(Stored):
    """One `ablate latency` measurement. Timings from different ones are never mixed."""

    format_version: int = FORMAT_VERSION
    device: str
    batch_size: int
    threads: int
    measured: float  # Unix time
    timings: dict[str, Timing]  # by the trials' `key`
