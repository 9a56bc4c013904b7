"""What a run leaves behind: checkpoints, its summary and history, logs and the model."""
