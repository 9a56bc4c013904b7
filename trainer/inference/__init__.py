"""Using a trained model: `predict` and `export`."""
