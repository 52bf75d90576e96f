"""The `train` section: the recipe."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ablate.registry import normalise, spelt_as
from ablate.study.values import Arguments, Reference, Section, Share, checked_by, of_type, real, unless_off, whole, word
from ablate.usercode.references import checked_reference, is_reference

OPTIMIZERS = ("scaled_muon", "adamw", "adam", "sgd", "lamb", "lion", "nadamw", "adan", "adafactor", "rmsprop", "muon")
LEVELS = ("auto", "none", "light", "medium", "strong")  # of augmentation
LENGTH = "train.epochs"  # as a factor, it sets arms apart into comparisons at equal length
Positive = Annotated[float, of_type(real(gt=0))]
NonNegative = Annotated[float, of_type(real(ge=0))]


def _crop(value: Any) -> Any:
    switch = str(value).lower()
    if switch in ("true", "yes", "on"):
        return "pad"
    return "none" if switch in ("false", "no", "off") else value


def _level(value: Any) -> Any:
    return unless_off(value) or "none"


def _optimizer(value: Any) -> str:
    """Whether timm has the name is for `plan.loading` to check, as that loads torch."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected a name such as adamw, or file.py:name, not {value!r}")
    if ":" in value:
        return checked_reference(value)
    return spelt_as(value, OPTIMIZERS) or normalise(value).replace("_", "")


def _freeze(value: Any) -> str | tuple[str, ...]:
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not names or not unless_off(value):
        return "none"
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"expected `backbone`, or names of layers or parameters such as ['stages.0'], not {value!r}")
    return "backbone" if isinstance(value, str) and spelt_as(value, ["backbone"]) else tuple(names)


class TrainSpec(Section):
    epochs: Annotated[int, of_type(whole(1, 10_000))] = 4
    """Passes over the training split."""
    batch_size: Annotated[int, of_type(whole(1, 65_536))] = 32
    """Images per optimiser step, over all of a trial's GPUs."""
    drop_last: bool = False
    """Leave out each epoch's short last batch."""
    lr: Positive = 5e-3
    """The peak learning rate. Each optimiser has its own default, and a lower one for fine-tuning."""
    head_lr_factor: Positive = 1.0
    """The head's learning rate as a multiple of `lr`. By default higher in fine-tuning, where it is new."""
    layer_decay: Annotated[float, of_type(real(gt=0, le=1))] = 1.0
    """Each layer's learning rate as a multiple of the next layer's; 1 is off."""
    freeze: Annotated[Any, checked_by(_freeze, str | list[str])] = "none"
    """`backbone` (all but the head), or names of layers or parameters, with wildcards."""
    optimizer: Annotated[str, checked_by(_optimizer, Annotated[str, Field(examples=list(OPTIMIZERS))])] = "scaled_muon"
    """`scaled_muon`, any of timm's names, `torch.optim:NAME` or `file.py:name`. With pretrained weights the default
    is `adamw`."""
    optimizer_args: Arguments = Field({})
    """The optimiser's keyword arguments. Under `space`, name one as `train.optimizer_args.NAME`."""
    weight_decay: NonNegative = 0.1
    """Each optimiser has its own default. Biases, norms, position tables and the class token are not decayed."""
    schedule: Annotated[str, of_type(word("linear", "cosine", "constant"))] = "linear"
    """After the warm-up: `linear`, `cosine` or `constant`."""
    warmup: Share = 0.2
    """The share of all steps over which the learning rate rises."""
    warmup_epochs: NonNegative | None = None
    """The warm-up in epochs, in place of `warmup`."""
    min_lr: NonNegative = 0.0
    """The learning rate at the end."""
    ema: Annotated[Share, BeforeValidator(lambda value: unless_off(value) or 0, float | bool)] = 0.0
    """The decay of a moving average of the weights, which is then scored and exported; 0 is off."""
    loss: Annotated[str, of_type(word("cross_entropy", otherwise=Reference))] = "cross_entropy"
    """`cross_entropy`, or your own as `file.py:name`, which also replaces `label_smoothing` and `class_weights`."""
    label_smoothing: Share = 0.1
    """The probability spread evenly over all classes."""
    class_weights: Annotated[str, of_type(word("auto", "balanced", "none"))] = "auto"
    """`balanced` gives every class the same weight in the loss. `auto` is `balanced` if the classes are uneven and
    the metric is `balanced_accuracy` or `macro_f1`, and otherwise `none`."""
    teacher: Annotated[str | None, BeforeValidator(unless_off)] = Field(None, min_length=1)
    """The folder of an export to distil from. In `retrain`, `best` is the run's best model."""
    teacher_factory: Annotated[Reference | None, BeforeValidator(unless_off)] = None
    """The teacher's `model.factory`, if it has one that the study does not name."""
    teacher_weight: Annotated[float, of_type(real(ge=0, le=1))] = 0.5
    """The teacher's share of the loss."""
    teacher_temperature: Positive = 2.0
    """What both models' logits are divided by."""
    clip_grad: NonNegative = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    lamb_clip: NonNegative = 0.0
    """The norm of `lamb`'s own gradient clipping, which follows `clip_grad`; 0 is off. timm's default is 1."""
    augment: Annotated[str, of_type(word(*LEVELS, otherwise=Reference)), BeforeValidator(_level, bool | str)] = "auto"
    """`auto`, `none`, `light`, `medium`, `strong` or `file.py:name`. The next six keys override a level, and a study
    that sets one gets no `auto`."""
    crop: Annotated[str, of_type(word("none", "pad", "resized")), BeforeValidator(_crop, bool | str)] = "none"
    """`pad` (or `true`) moves the image by up to an eighth of its side; `resized` is ImageNet's random resized crop."""
    flip: bool = False
    """Flip each training image horizontally with probability 0.5."""
    randaugment: Annotated[float, of_type(real(ge=0, le=10))] = 0.0
    """RandAugment's magnitude, from 0 (off) to 10."""
    mixup: NonNegative = 0.0
    """Mixup's alpha; 0 is off."""
    cutmix: NonNegative = 0.0
    """CutMix's alpha; 0 is off. With Mixup also on, each batch gets one of the two."""
    erasing: Annotated[float, of_type(real(ge=0, le=1))] = 0.0
    """The probability of random erasing."""
    precision: Annotated[str, of_type(word("auto", "fp32"))] = "auto"
    """`auto` is bf16 on a GPU (fp16 with loss scaling on older cards) and fp32 on a CPU, where only
    `scaled_muon` uses bf16, for wide matrices and if the processor has it. Or `fp32`."""

    @field_validator("optimizer_args")
    @classmethod
    def _not_our_keys(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in arguments.keys() & {"lr", "weight_decay", "layer_decay"}:
            raise ValueError(f"`{name}` has a key of its own, train.{name}")
        return arguments

    @model_validator(mode="after")
    def _consistent(self) -> "TrainSpec":
        if self.warmup_epochs is not None and self.warmup_epochs >= self.epochs:
            raise ValueError(f"warmup_epochs ({self.warmup_epochs:g}) must be fewer than epochs ({self.epochs})")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr:g}) is above lr ({self.lr:g})")
        return self

    @property
    def has_own_loss(self) -> bool:
        return is_reference(self.loss)

    @property
    def has_own_augmentation(self) -> bool:
        return is_reference(self.augment)

    def steps_per_epoch(self, images: int) -> int:
        return max(images // self.batch_size, 1) if self.drop_last else -(-images // self.batch_size)
