# Does shifting the windows matter? All four shifts, for attention and the spatial MLP.
#   python -m ablate.run search_spaces/shift.yaml
# 12 minutes or less on two CPU cores.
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
  model.block: {choice: [attention, spatial_mlp]}
  model.shift: {choice: [mask, pad, cyclic, none]}
ablation: {design: grid, seeds: 5}
