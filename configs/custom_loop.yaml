# A custom loop on two workers that survives crashes. Delete the checkpoints to train afresh.
workdir: ../examples
jobs:
  ps: 2
  worker:
    replicas: 2
    command: python custom_loop.py
    preload: true
restarts: 2
checkpoint: {dir: ../.tfcluster/custom_loop, every: 1s}
