# Does a grouped spatial MLP with padding-shift match window attention with mask-shift?
#   python -m ablate.run search_spaces/attention_vs_mlp.yaml --set data.source=FOLDER
#   ablate confirm runs/attention_vs_mlp --seeds 3
# On 20,000 training images, the two take 112 minutes of CPU time on an AMD EPYC: about an hour on two cores.
# FOLDER has train/, val/ and test/. Without --set it downloads all of CIFAR-10. docs/benchmarks.md has the result.
data: {source: cifar10, image_size: 32}
model:
  block: attention
  shift: mask
  patch_size: 4
  embed_dim: 32
  depths: [2, 2]
  window_size: 4
  mlp_ratio: 2
train: {batch_size: 64, crop: pad, flip: true}
space:
  train.epochs: {choice: [3, 12]}
ablation:
  arms:
    attention: {}
    attention without shift: {model.shift: none}
    spatial MLP: {model.block: spatial_mlp, model.shift: pad}
    spatial MLP without shift: {model.block: spatial_mlp, model.shift: none}
    no mixer: {model.block: identity}
  match: flops
  tune: auto
  seeds: 3
