# Four workers meet at a barrier on the ps, and share a parameter there.
workdir: ../examples
jobs:
  ps: 1
  worker:
    replicas: 4
    command: python barrier_rounds.py
    preload: true
