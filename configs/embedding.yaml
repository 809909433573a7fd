# An embedding table that is split over two ps, and trained row by row.
workdir: ../examples
jobs:
  ps: 2
  worker:
    replicas: 2
    command: python embedding.py
    preload: true
