"""Triton kernels. `choice` and `fusing` decide when they serve, and import the other files only then."""
