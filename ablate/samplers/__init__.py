"""Which model a search tries next: Optuna's samplers, and ours."""
