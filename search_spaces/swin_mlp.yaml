# Swin against Swin-MLP: which small model is best at each budget?
#   python -m ablate.run search_spaces/swin_mlp.yaml
# About 100 seconds on two cores of an AMD EPYC. The best model reaches about 90% on validation.
name: swin_mlp
data:
  source: fashion_mnist_sample
  image_size: 32
model:
  patch_size: 4      # a map of 8×8 tokens, so every model has at least four windows in its first stage
train: {epochs: 4, batch_size: 32}
space:
  model.block: {choice: [spatial_mlp, attention]}
  model.shift: {choice: [pad, mask, none]}
  model.window_size: {choice: [2, 4]}
  model.depths: {choice: [[2], [2, 1], [2, 2]]}   # every second block shifts
  model.embed_dim: {choice: [8, 12, 16, 24, 32]}
  model.heads: {choice: [2, 4]}
  model.mlp_ratio: {choice: [1, 2]}
search: {trials: 18, seed: 0, max_flops: 3M}
