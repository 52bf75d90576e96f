"""The `search`, `ablation` and `resources` sections, and the file as a whole."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from ablate.formatting import RUNTIME_NAMES
from ablate.registry import METRICS, spelt_as
from ablate.study.data import DataSpec
from ablate.study.model import ModelSpec
from ablate.study.train import Positive, TrainSpec
from ablate.study.values import (
    Duration,
    Milliseconds,
    Quantity,
    Section,
    Seed,
    as_tuple,
    checked_by,
    of_type,
    one_or_list,
    real,
    whole,
    word,
)

SAMPLERS = {
    "cost_aware": "Models the score alone, and uses the cost that is known beforehand.",
    "tpe": "Optuna's tree-structured Parzen estimator.",
    "nsga2": "Optuna's NSGA-II, with a population sized to the budget.",
    "gp": "Optuna's Gaussian process sampler.",
    "random": "Optuna's random sampler.",
}
LOGGERS = ("tensorboard", "mlflow", "wandb")
MATCHES = ("flops", "params", "none")
MAX_SEEDS = 1000
USUAL_TRIALS, MAX_TRIALS = 16, 100_000
MOST_TRIALS_PER_WORKER = 32  # torch has no more CUDA streams to give
RATE_STEP = 2  # between the learning rates of `tune: auto`


def _switch(value: Any) -> Any:
    return "auto" if str(value).lower() == "auto" else TypeAdapter(bool).validate_python(value)


class SearchSpec(Section):
    trials: Annotated[int, of_type(whole(1, MAX_TRIALS))] | None = None
    """How many distinct models to train, counting earlier launches. By default 16, or as many as `budget` allows."""
    budget: Duration | None = None
    """The training time of all trials together, over all launches (`90s`, `30m`, `2h`)."""
    cost: Annotated[str, of_type(word("flops", "params", "latency"))] = "flops"
    """The cost that the Pareto front trades against the score: `flops`, `params` or `latency`."""
    sampler: Annotated[str, of_type(word(*SAMPLERS))] = "cost_aware"
    """What picks the next model: `cost_aware`, `tpe`, `nsga2`, `gp` or `random`."""
    seed: Seed = 0
    """The seed for the sampler, and for every trial's weights and data order."""
    min_flops: Quantity | None = None
    """Models with fewer FLOPs are skipped. Write `3000000`, `3e6` or `3M`."""
    max_flops: Quantity | None = None
    """Models with more FLOPs are skipped."""
    max_params: Quantity | None = None
    """Models with more parameters are skipped."""
    max_latency: Milliseconds | None = None
    """Slower models are skipped. Write `2.5ms` or `800us`; a bare number is in milliseconds."""
    latency_runtime: Annotated[str, of_type(word(*RUNTIME_NAMES))] = "torch"
    """What is timed: `torch` (eager PyTorch), or `onnx` (the exported file, in onnxruntime on the CPU)."""
    latency_device: str | None = None
    """Where latency is measured: `cpu`, `cuda` or `cuda:N` of the launching machine. By default a GPU if it has one."""
    latency_batch_size: Annotated[int, of_type(whole(1, 65_536))] = 1
    """Latency is the median time for a batch of this size."""
    latency_threads: Annotated[int, of_type(whole(1, 1024))] = 1
    """The CPU threads that latency is measured with."""
    time_limit: Duration | None = None
    """Start no trial after this long in one launch (`90s`, `2h`). Running trials go on to their end or next pause."""
    early_stopping: Annotated[Any, checked_by(_switch, bool | word("auto"))] = "auto"
    """Pause trials that are unlikely to reach the front. `auto` is on with a `budget` and the default sampler."""

    @property
    def most_trials(self) -> int:
        return self.trials or (MAX_TRIALS if self.budget else USUAL_TRIALS)

    @property
    def is_timed(self) -> bool:
        return self.cost == "latency" or self.max_latency is not None

    @property
    def pauses(self) -> bool:
        if self.early_stopping == "auto":  # where only trials are counted, a whole one costs no more than a short one
            return self.sampler == "cost_aware" and self.budget is not None
        return bool(self.early_stopping)

    @model_validator(mode="after")
    def _consistent(self) -> "SearchSpec":
        if self.min_flops and self.max_flops and self.min_flops > self.max_flops:
            raise ValueError(f"min_flops ({self.min_flops:,}) is above max_flops ({self.max_flops:,})")
        if self.latency_runtime == "onnx" and (self.latency_device or "cpu").lower() != "cpu":
            raise ValueError(f"latency_runtime: onnx is timed on the CPU, and latency_device is {self.latency_device}")
        return self


def _learning_rates(value: Any) -> Any:
    """`tune: {train.lr: {choice: [...]}}` and its shorter spellings all mean the list."""
    while isinstance(value, dict):
        if len(value) != 1 or not value.keys() <= {"train", "train.lr", "lr", "choice"}:
            raise ValueError("only the learning rate is tuned; write auto, or a list such as [1e-3, 3e-3, 1e-2]")
        (value,) = value.values()
    if isinstance(value, str) and spelt_as(value, ["auto"]):
        return "auto"
    return TypeAdapter(Rates).validate_python(value if isinstance(value, list | tuple) else [value])


Rates = one_or_list(Positive, 32)
LearningRates = Annotated[Any, checked_by(_learning_rates, word("auto") | Rates)]


def _model_key(key: str) -> str:
    """A bare name is an argument."""
    return key if key.startswith("model.") else f"model.args.{key.removeprefix('args.')}"


ModelKey = Annotated[str, AfterValidator(_model_key)]


class AblationSpec(Section):
    design: Annotated[str, of_type(word("one_at_a_time", "grid", "arms", "cumulative"))] = "one_at_a_time"
    """How the arms (the variants to compare) are chosen: `one_at_a_time` or `grid` over the factors of `space`, or
    `arms`, the default when arms are named. With `cumulative`, each arm keeps the changes of those before it, and is
    compared with the previous arm."""
    arms: dict[str, dict[str, Any] | None] = Field({})
    """Each arm's name, and the dotted keys that it changes. An arm that changes nothing names the baseline.
    An arm may have its own `match`. Beside them, the factors of `space` are conditions, within each of which every arm
    is compared."""
    seeds: Annotated[Any, of_type(word("auto", otherwise=whole(1, MAX_SEEDS)))] = 5
    """Every arm is trained with seeds 0, 1 and so on. `auto` starts with 3, and adds more while a verdict is open."""
    max_seeds: Annotated[int, of_type(whole(3, MAX_SEEDS))] = 20
    """The most seeds that `seeds: auto` gives an arm."""
    match: Annotated[str, of_type(word("flops", "params"))] | None = None
    """`flops` or `params`: resize each arm to come closest to the baseline's."""
    resize: Annotated[tuple[str, ...], of_type(one_or_list(ModelKey, 32)), AfterValidator(as_tuple)] | None = None
    """The key that `match` changes, such as `model.args.width`. From a list, each arm uses the first key that it
    has. The windowed backbone defaults to `embed_dim` or `widths`."""
    tune: LearningRates | None = None
    """Learning rates that each arm tries on a separate seed, so that arms are compared at their best rates. `auto`
    searches for the best rate."""
    margin: Annotated[float, of_type(real(gt=0, le=0.1))] = 0.005
    """Arms are `equivalent` within this difference in score; 0.005 is half a percentage point."""
    alpha: Annotated[float, of_type(real(gt=0, lt=0.5))] = 0.05
    """The allowed chance of any false verdict in the study."""
    summaries: bool = True
    """With conditions, also test each named arm's mean difference and its trends, under the same correction."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, section: Any) -> Any:
        if isinstance(section, dict) and str(section.get("match")).lower() == "none":
            section = section | {"match": None}
        return {"design": "arms"} | section if isinstance(section, dict) and section.get("arms") else section

    def match_of(self, arm: str | None) -> str | None:
        """The cost that a named arm is matched on, if any."""
        own = (self.arms.get(arm or "") or {}).get("match")
        measure = spelt_as(str(own), MATCHES) if own else self.match
        return None if measure == "none" else measure

    def first_rates(self, own: float) -> tuple[float, ...]:
        """What tuning starts with, for an arm whose own learning rate is `own`."""
        return (own / RATE_STEP, own, own * RATE_STEP) if self.tune == "auto" else tuple(self.tune or ())


class ResourcesSpec(Section):
    gpus_per_trial: Annotated[Any, of_type(word("auto", otherwise=real(ge=0, le=1024)))] = "auto"
    """`auto` lets trials share a GPU, or uses CPUs if there is none. 0 keeps to the CPUs, 1 gives each trial a GPU,
    0.25 puts four on one, and 2 or more trains data-parallel."""
    trials_per_worker: Annotated[Any, of_type(word("auto", otherwise=whole(1, MOST_TRIALS_PER_WORKER)))] = "auto"
    """Trials that one process trains at once. Each GPU has one such worker. `auto` is 1 on CPUs, and on a GPU as many
    as fit and still gain."""
    cpus_per_trial: Annotated[int, of_type(whole(1, 1024))] = 1
    """Threads of each training process."""
    workers_per_trial: Annotated[int, of_type(whole(1, 1024))] = 1
    """Data-parallel processes of a trial on CPUs."""
    loader_workers: Annotated[Any, of_type(word("auto", otherwise=whole(0, 256)))] = "auto"
    """Processes, each with a CPU reserved, that decode streamed data for each training process."""
    max_concurrent: Annotated[int, of_type(whole(1, 100_000))] | None = None
    """Trials at once. By default as many as fit."""
    gpu_memory: Quantity | None = None
    """The bytes of each GPU that `trials_per_worker: auto` may use, such as `40G`. By default the smallest GPU's."""
    compile: Annotated[Any, of_type(word("auto", "always", "never"))] = "auto"
    """`always`, `never`, or `auto`: `torch.compile` on a GPU, for a trial that is long enough to repay it."""
    graphs: Annotated[Any, of_type(word("auto", "never"))] = "auto"
    """`auto` replays the training step as a CUDA graph where that is safe. Or `never`."""
    kernels: Annotated[Any, of_type(word("auto", "never"))] = "auto"
    """`auto` runs the backbone's mixers, norms and GELU as Triton kernels on a GPU. Or `never`."""
    checkpoint_every: Duration = 10.0
    """A trial's state is saved after the first epoch that ends this many seconds after the last save,
    and when it pauses."""
    storage: str | None = None
    """A path or `s3://` URI that all nodes reach, for checkpoints. By default the run folder."""
    retries: Annotated[int, of_type(whole(0, 100))] = 3
    """Restarts of a crashed trial, counted since its last new epoch."""
    hang_timeout: Duration = 1800.0
    """A trial that takes no training or validation step for this many seconds counts as crashed."""

    @field_validator("storage")
    @classmethod
    def _no_secret(cls, storage: str | None) -> str | None:
        if storage and re.match(r"\w+://[^/]*:.*@", storage):
            raise ValueError("the report would show these credentials; pass them in the environment")
        return storage

    @model_validator(mode="after")
    def _whole_cards(self) -> "ResourcesSpec":
        if self.gpus_per_trial != "auto" and self.gpus_per_trial > 1 and self.gpus_per_trial % 1:
            raise ValueError("gpus_per_trial above 1 must be a whole number")
        if self.workers_per_trial > 1 and self.gpus_per_trial not in ("auto", 0):
            raise ValueError("workers_per_trial is for CPUs; with GPUs, gpus_per_trial sets the workers")
        if self.trials_per_worker not in ("auto", 1) and self.processes > 1:
            raise ValueError(
                "trials_per_worker is not for data-parallel trials, which have their workers to themselves"
            )
        return self

    @property
    def processes(self) -> int:
        """Of one trial."""
        return int(max(self.workers_per_trial, 0 if self.gpus_per_trial == "auto" else self.gpus_per_trial))


def _text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _metric(value: Any) -> Any:
    others = {"top1": "accuracy", "top1_accuracy": "accuracy", "f1_macro": "macro_f1", "roc_auc": "auc", "auroc": "auc"}
    return others.get(spelt_as(str(value), others) or "", value)


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _logger_names(value: Any) -> Any:
    names = [] if str(value).lower() in ("none", "false", "off") else _listed(value)
    return ["wandb" if str(name).lower() == "w&b" else name for name in names] if isinstance(names, list) else names


Loggers = Annotated[
    tuple[Annotated[str, of_type(word(*LOGGERS))], ...],
    BeforeValidator(_logger_names, json_schema_input_type=word(*LOGGERS) | list[word(*LOGGERS)]),  # type: ignore[misc]
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
]


class StudySpec(Section):
    name: Annotated[str, BeforeValidator(_text)] = Field("study", min_length=1, max_length=200)
    """Names the report and the run folder. By default the file's stem."""
    plugins: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Python files, relative to the study file, or installed modules that register parts of a model."""
    metric: Annotated[str, of_type(word("auto", *METRICS)), BeforeValidator(_metric)] = "auto"
    """The score that ranks models: `accuracy`, `balanced_accuracy`, `macro_f1` or `auc`. `auto` is `accuracy`, or
    `balanced_accuracy` if the largest class has over twice the training images of the smallest."""
    data: DataSpec = Field(default_factory=DataSpec)
    """The images."""
    model: ModelSpec = Field(default_factory=ModelSpec)
    """The model; in an ablation, the baseline."""
    train: TrainSpec = Field(default_factory=TrainSpec)
    """The training recipe."""
    space: dict[str, Any] = Field({})
    """What varies: keys of `model`, `train` or, beside named arms, `data`, each with a choice or a range."""
    search: SearchSpec | None = None
    """Look for the best models at each cost. The default."""
    ablation: AblationSpec | None = None
    """Compare arms over several seeds, in place of `search`."""
    resources: ResourcesSpec = Field(default_factory=ResourcesSpec)
    """What each trial runs on."""
    logging: Loggers = ()
    """Send each trial's curves and settings to `tensorboard`, `mlflow` or `wandb`."""
