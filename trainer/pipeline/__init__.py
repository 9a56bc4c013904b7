"""tf.data: order, decode, augment, batch. It holds no Python callback, so it runs on a TPU pod."""
