"""Families of models: resolving, building, counting, loading and exporting them.

The built-in backbone is `windowed/`: the spatial MLP and attention are in its `mixers/`, and Triton in its `kernels/`.
"""
