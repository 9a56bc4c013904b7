"""Tables and plots from run folders and benchmark files. Nothing here needs TensorFlow."""
