# Two actors feed a learner through a queue, and get its policy from a shared variable.
workdir: ../examples
x-script: &script
  command: python actor_learner.py
  preload: true
jobs:
  ps: 1
  learner: *script
  actor:
    <<: *script
    replicas: 2
wait_for: [learner, actor]
