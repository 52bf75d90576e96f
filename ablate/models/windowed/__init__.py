"""Swin, Swin-MLP and ViT: one backbone of stages of windowed blocks."""
