"""Where images and labels come from. Nothing here needs TensorFlow."""
