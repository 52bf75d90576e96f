# Does attention beat the spatial MLP, at equal width and at equal FLOPs? And do shifts and positions matter?
#   python -m ablate.run search_spaces/founding.yaml
#   ablate figure runs/founding --kind scaling --out scaling.pdf
# 105 trials on CIFAR-100, which is downloaded. They are sized for about a quarter of an hour on one large GPU.
# It has not been run, so neither that time nor any result is measured.
data: {source: cifar100, image_size: 32}
model: {block: attention, shift: mask, position: relative, patch_size: 2, depths: [2, 2, 2], window_size: 4, mlp_ratio: 2}
train: {epochs: 20, batch_size: 128, crop: pad, flip: true}
space:
  model.embed_dim: {choice: [32, 48, 64]}
ablation:
  arms:
    attention: {}
    spatial MLP: {model.block: spatial_mlp, model.shift: pad}
    spatial MLP at equal FLOPs: {model.block: spatial_mlp, model.shift: pad, match: flops}
    spatial MLP with no shift: {model.block: spatial_mlp, model.shift: none}
    no shift: {model.shift: none}
    absolute positions: {model.position: absolute}
    no positions: {model.position: none}
  seeds: 5
