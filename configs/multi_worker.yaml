# MultiWorkerMirroredStrategy. It has no use for a ps, and hangs if the cluster lists one.
workdir: ../examples
jobs:
  worker:
    replicas: 2
    command: python multi_worker.py
