"""Training one model in plain PyTorch."""
