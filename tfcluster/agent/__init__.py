"""The agent starts, watches and ends one host's tasks. It imports no TensorFlow."""
