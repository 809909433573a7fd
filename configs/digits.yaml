# ParameterServerStrategy with only the chief running a script. The workers and the ps are
# resident: tfcluster starts their servers.
workdir: ../examples
jobs:
  chief:
    command: python digits.py
  worker: 2
  ps: 2
