# From a Swin to a ConvNeXt-like network, one change at a time. Each arm is compared with the one before.
#   python -m ablate.run search_spaces/swin_to_convnext.yaml
# 3 minutes of CPU time on an AMD EPYC, shared over your cores. docs/benchmarks.md has the result.
data: {source: fashion_mnist_sample, image_size: 32}
model:
  block: attention
  patch_size: 4
  embed_dim: 24
  depths: [2, 2]
  heads: [2, 4]
  window_size: 4
  mlp_ratio: 2
train: {epochs: 2, batch_size: 64}
ablation:
  design: cumulative
  arms:
    swin: {}
    later stage deeper: {model.depths: [1, 3]}
    conv downsampling: {model.downsample: conv}
    depthwise 3x3: {model.block: conv, model.window_size: 3}
    depthwise 7x7: {model.window_size: 7}
    layer scale: {model.layer_scale: 0.1}
  seeds: 3
