# Keras `fit` on two workers, with the result of one process.
workdir: ../examples
jobs:
  worker:
    replicas: 2
    command: python keras_fit.py
    preload: true
