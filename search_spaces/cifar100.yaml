# Swin against Swin-MLP on CIFAR-100, with the published ImageNet recipe. For GPUs; not yet run.
#   python -m ablate.run search_spaces/cifar100.yaml
# Its run time and accuracy are not yet measured.
data: {source: cifar100, image_size: 32}
model: {patch_size: 2, head_dim: 16, shift: mask, drop_path: 0.2}
train:
  epochs: 300
  warmup_epochs: 20
  batch_size: 1024
  optimizer: adamw
  lr: 1e-3
  schedule: cosine
  weight_decay: 0.05
  clip_grad: 5
  label_smoothing: 0.1
  crop: pad
  flip: true
  randaugment: 9
  mixup: 0.8
  cutmix: 1.0
  erasing: 0.25
space:
  model.block: {choice: [attention, spatial_mlp]}
  model.embed_dim: {choice: [48, 64, 96]}
  model.depths: [2, {choice: [2, 4, 6]}, {choice: [2, 4]}]
  model.head_dim: {choice: [8, 16]}
  model.window_size: {choice: [4, 8]}
  model.mlp_ratio: {choice: [2, 4]}
search: {trials: 24}
