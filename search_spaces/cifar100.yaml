# Swin against Swin-MLP on CIFAR-100, with the official ImageNet recipe. For GPUs; not yet run.
#   python -m ablate.run search_spaces/cifar100.yaml
# Its run time and accuracy are not yet measured, and there is no official figure.
#
# As the official code does at 32 pixels, it pads and crops for training, and evaluates on the whole image.
# What still differs from that code:
# - The models are smaller, with three stages and patches of 2 pixels.
# - A tenth of the training images is held out for validation.
# - The warm-up starts from 1.2e-6, and not from 1e-6.
# - Pixels are normalised by the mean and standard deviation of the training split, and not by ImageNet's constants.
# - RandAugment's warps are bilinear, and not bicubic. Random erasing draws one field of noise for a batch.
# - Mixup and CutMix draw once for the whole batch, and not once on each GPU.
# - Mixed precision is bf16 where the card has it, and not fp16.
data: {source: cifar100, image_size: 32, channels: 3, fit: crop, eval_crop: 1.0, val_fraction: 0.1}
model:
  patch_size: 2
  head_dim: 16
  shift: mask
  position: relative
  pool: avg
  embed_norm: true
  norm_eps: 1e-5
  init: published
  drop_path: 0.2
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
  crop: pad
  flip: true
  randaugment: 9
  mixup: 0.8
  cutmix: 1.0
  erasing: 0.25
  precision: auto
space:
  model.block: {choice: [attention, spatial_mlp]}
  model.embed_dim: {choice: [48, 64, 96]}
  model.depths: [2, {choice: [2, 4, 6]}, {choice: [2, 4]}]
  model.head_dim: {choice: [8, 16]}
  model.window_size: {choice: [4, 8]}
  model.mlp_ratio: {choice: [2, 4]}
search: {trials: 24}
