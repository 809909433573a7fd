"""The launcher decides what happens in a run, and reports it. It imports no TensorFlow."""
