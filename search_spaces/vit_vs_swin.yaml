# ViT against Swin, at about equal FLOPs and each at its best learning rate.
#   python -m ablate.run search_spaces/vit_vs_swin.yaml
# 7 minutes of CPU time on an AMD EPYC, shared over your cores. docs/benchmarks.md has the result.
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
ablation:
  arms:
    swin: {}
    vit:
      model.depths: [4]
      model.heads: 2
      model.window_size: global
      model.position: absolute
      model.pool: token
  seeds: 5
  match: flops
  tune: auto
