# Real predictions for `python -m benchmarks.verdicts coverage`: five arms, ten seeds, 42,000 unseen images.
data: {source: fashion_mnist, image_size: 16, val_fraction: 0.7, fraction: 0.25}
model: {block: attention, patch_size: 4, embed_dim: 16, depths: [2], heads: 2, window_size: 2, mlp_ratio: 2}
train: {epochs: 2, batch_size: 64}
ablation:
  seeds: 10
  arms:
    attention: {}
    no_shift: {model.shift: none}
    wider: {model.embed_dim: 24}
    spatial_mlp: {model.block: spatial_mlp}
    no_mixer: {model.block: identity}
