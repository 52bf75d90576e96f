# A block of your own: the gated mixer in gated_mixer.py, against the spatial MLP.
#   python -m ablate.run search_spaces/plugin.yaml
# 2 minutes of CPU time on an AMD EPYC, shared over your cores. Each arm reaches about 88%.
plugins: [gated_mixer.py]
data: {source: fashion_mnist_sample, image_size: 32}
model: {block: spatial_mlp, patch_size: 4, embed_dim: 24, depths: [2, 2], window_size: 4, mlp_ratio: 2}
train: {epochs: 2, batch_size: 64}
ablation:
  arms:
    spatial_mlp: {}
    gated_sigmoid: {model.block: gated, model.options.gate: sigmoid}
    gated_tanh: {model.block: gated, model.options.gate: tanh}
  seeds: 3
