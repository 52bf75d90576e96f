"""Swin, Swin-MLP and ViT: one backbone of stages of windowed blocks.

The spatial MLP is `mixers/spatial_mlp.py`, and its Triton kernel is `kernels/spatial_mlp.py`. Attention is beside each.
"""
