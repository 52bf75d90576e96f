# Does the token mixer matter? Attention against the spatial MLP and two controls, at equal width.
#   python -m ablate.run search_spaces/mixer.yaml
# About 5 minutes on two CPU cores. Accuracies run from about 86% to 90%; see docs/ablations.md.
data: {source: fashion_mnist_sample, image_size: 32}
model:
  block: attention
  shift: mask
  patch_size: 4
  embed_dim: 24
  depths: [2, 2]
  heads: [2, 4]
  window_size: 4
  mlp_ratio: 2
train: {epochs: 4, batch_size: 64, lr: 5e-3}
space:
  model.block: {choice: [attention, spatial_mlp, pooling, identity]}
ablation: {design: one_at_a_time, seeds: 5}
