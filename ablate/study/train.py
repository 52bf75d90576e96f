"""The `train` section: the recipe."""

from typing import Annotated, Any

from pydantic import BeforeValidator, model_validator

from ablate.study.values import Section, Share, of_type, real, whole, word

OPTIMIZERS = ("scaled_muon", "adamw", "adam", "sgd", "lamb", "lion", "nadamw", "adan", "adafactor", "rmsprop", "muon")
LENGTH = "train.epochs"  # as a factor, it sets arms apart into comparisons at equal length
Positive = Annotated[float, of_type(real(gt=0))]
NonNegative = Annotated[float, of_type(real(ge=0))]


def _crop(value: Any) -> Any:
    switch = str(value).lower()
    if switch in ("true", "yes", "on"):
        return "pad"
    return "none" if switch in ("false", "no", "off") else value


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
    optimizer: Annotated[str, of_type(word(*OPTIMIZERS))] = "scaled_muon"
    """`scaled_muon`, or timm's `adamw`, `adam`, `sgd`, `lamb`, `lion`, `nadamw`, `adan`, `adafactor`, `rmsprop` or
    `muon`. With pretrained weights the default is `adamw`."""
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
    label_smoothing: Share = 0.1
    """The probability spread evenly over all classes."""
    class_weights: Annotated[str, of_type(word("auto", "balanced", "none"))] = "auto"
    """`balanced` gives every class the same weight in the loss. `auto` is `balanced` if the classes are uneven and
    the metric is `balanced_accuracy` or `macro_f1`, and otherwise `none`."""
    clip_grad: NonNegative = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    lamb_clip: NonNegative = 0.0
    """The norm of `lamb`'s own gradient clipping, which follows `clip_grad`; 0 is off. timm's default is 1."""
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

    @model_validator(mode="after")
    def _consistent(self) -> "TrainSpec":
        if self.warmup_epochs is not None and self.warmup_epochs >= self.epochs:
            raise ValueError(f"warmup_epochs ({self.warmup_epochs:g}) must be fewer than epochs ({self.epochs})")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr:g}) is above lr ({self.lr:g})")
        return self

    def steps_per_epoch(self, images: int) -> int:
        return max(images // self.batch_size, 1) if self.drop_last else -(-images // self.batch_size)
