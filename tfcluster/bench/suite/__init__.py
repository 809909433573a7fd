"""A file per benchmark. Only the functions that run in tasks import TensorFlow."""
