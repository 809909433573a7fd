# ParameterServerStrategy with one script for all roles. The run ends when the chief does.
workdir: ../examples
x-script: &script
  command: python one_script.py
  preload: true  # TensorFlow is imported once, not once per task
jobs:
  chief: *script
  worker:
    <<: *script
    replicas: 2
  ps: *script
