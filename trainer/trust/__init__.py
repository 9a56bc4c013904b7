"""The statistics of a head on frozen features, and of how far to trust a model. No TensorFlow."""
