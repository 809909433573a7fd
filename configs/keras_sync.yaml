# Keras `fit` on two workers, which average their weights after each batch.
workdir: ../examples
jobs:
  ps: 1
  worker:
    replicas: 2
    command: python keras_sync.py sync
    preload: true
