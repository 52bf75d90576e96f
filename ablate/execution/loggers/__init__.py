"""`logging`: sending curves and settings to TensorBoard, MLflow or W&B."""
