# Swin-T/C24 against SwinMLP-T/C24 on ImageNet, with the official recipe. For 8 GPUs a trial; not yet run.
#   python -m ablate.run search_spaces/imagenet.yaml --set data.source=/path/to/imagenet
# Its run time is not yet measured. docs/ablations.md has the official figures.
#
# What still differs from the official code:
# - The warm-up starts from 4e-8, and not from 1e-6.
# - Pixels are normalised by the mean and standard deviation of the training split, and not by ImageNet's constants.
# - Evaluation keeps 87.5% of the shorter side, where the official rounding keeps 256 of 292 pixels.
# - RandAugment's warps are bilinear, and not bicubic. Random erasing takes its noise from one strip for an epoch.
# - Mixup and CutMix draw once for the whole batch, and not once on each GPU.
# - Mixed precision is bf16 where the card has it, and not fp16.
# - Validation images that are also training images, or that have two labels, are not scored.
data:
  source: imagenet   # train/ and val/, each with class folders
  image_size: 256
  channels: 3
  fit: crop
  eval_crop: 0.875
model: {preset: swin_tiny_c24, init: published, drop_path: 0.2}
train:
  epochs: 300
  batch_size: 1024
  drop_last: true
  optimizer: adamw
  lr: 1e-3           # the official 5e-4 and 5e-6 are for a batch of 512, and scale with it
  min_lr: 1e-5
  schedule: cosine
  warmup_epochs: 20
  weight_decay: 0.05
  clip_grad: 5
  label_smoothing: 0.1
  crop: resized
  flip: true
  randaugment: 9
  mixup: 0.8
  cutmix: 1.0
  erasing: 0.25
  precision: auto
ablation:
  arms:
    swin: {}
    swin_mlp: {model.block: spatial_mlp, model.shift: pad}
  seeds: 3
resources: {gpus_per_trial: 8}
