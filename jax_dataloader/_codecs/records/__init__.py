"""tf.train.Example, and what TFDS builds on it."""
