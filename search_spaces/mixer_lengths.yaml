# The token mixers on all of Fashion-MNIST, at three training lengths.
#   python -m ablate.run search_spaces/mixer_lengths.yaml
# 23 minutes or less on two CPU cores, and a download.
data: {source: fashion_mnist, image_size: 32}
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
  train.epochs: {choice: [1, 2, 4]}
ablation: {design: grid, seeds: 3}
