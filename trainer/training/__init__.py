"""The training step, evaluation, checkpoints, logs, and the loop that joins them."""
