"""Running trials: the only importer of Ray and Optuna."""
