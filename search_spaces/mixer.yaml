# Does the token mixer matter? Attention against the spatial MLP and two controls, at equal width.
#   python -m ablate.run search_spaces/mixer.yaml
# 5 minutes of CPU time on an AMD EPYC, shared over your cores. docs/benchmarks.md has the result.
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
train: {epochs: 4, batch_size: 64}
space:
  model.block: {choice: [attention, spatial_mlp, pooling, identity]}
ablation: {design: one_at_a_time, seeds: 5}
