"""What runs leave on disk: plain, versioned JSON that needs no TensorFlow to read."""
