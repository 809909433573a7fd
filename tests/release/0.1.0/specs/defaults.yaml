jobs:
  chief: {command: python train.py}
  worker: {command: python train.py}
  ps: 1
checkpoint: {dir: checkpoints}
kubernetes: {launcher: {}}
