# Swin-T/C24 against SwinMLP-T/C24 on ImageNet, at the published scale. For 8 GPUs a trial; not yet run.
#   python -m ablate.run search_spaces/imagenet.yaml --set data.source=/path/to/imagenet
# Its run time is not yet measured. The official figures, of one run each, are 81.6% and 79.4%.
data: {source: imagenet, image_size: 256}   # train/ and val/, each with class folders
model: {preset: swin_tiny_c24, drop_path: 0.2}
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
  crop: resized
  flip: true
  randaugment: 9
  mixup: 0.8
  cutmix: 1.0
  erasing: 0.25
ablation:
  arms:
    swin: {}
    swin_mlp: {model.block: spatial_mlp, model.shift: pad}
  seeds: 3
resources: {gpus_per_trial: 8}
