# Keras `fit` on two workers, which push their changes whenever they have some.
workdir: ../examples
jobs:
  ps: 1
  worker:
    replicas: 2
    command: python keras_sync.py async
    preload: true
