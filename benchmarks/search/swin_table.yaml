# The grid behind swin_table.csv: 160 Swin and Swin-MLP models, each trained once by version 0.2.0.
#   ablate run benchmarks/search/swin_table.yaml && python -m benchmarks.search.record_table runs/swin_table
data: {source: fashion_mnist_sample, image_size: 32, fraction: 0.4}
model: {shift: mask, heads: [2, 4]}
train: {epochs: 6, batch_size: 64, augment: none}
space:
  model.block: {choice: [spatial_mlp, attention]}
  model.patch_size: {choice: [4, 8]}
  model.embed_dim: {choice: [8, 12, 16, 24, 32]}
  model.depths: {choice: [[1, 1], [2, 2]]}
  model.window_size: {choice: [2, 4]}
  model.mlp_ratio: {choice: [1, 4]}
search: {trials: 160, sampler: random}
