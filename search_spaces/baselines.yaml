# timm's models on the same plot as a front of ours.
#   python -m ablate.run search_spaces/baselines.yaml
# 2 minutes of CPU time on an AMD EPYC, shared over your cores.
# Ours reach 86% to 89%, and timm's, which are made for larger images, 84% to 86%.
data: {source: fashion_mnist_sample, image_size: 32}
model: {patch_size: 4, depths: [2, 2], window_size: 4, mlp_ratio: 2}
train: {epochs: 2, batch_size: 64}
space:
  # Where a timm model is chosen, the backbone's factors do not apply.
  model.timm: {choice: [null, lcnet_050, mobilenetv3_small_050]}
  model.block: {choice: [attention, conv]}
  model.embed_dim: {choice: [12, 24]}
search: {trials: 6}
