"""What runs the stages: a loop, threads, processes, torch or tf.data."""
