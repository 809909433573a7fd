# tf.compat.v1 between-graph replication, for a script that takes the classic flags.
workdir: ../examples
jobs:
  ps:
    command: &command >-
      python between_graph.py --job_name={job} --task_index={index}
      --ps_hosts={ps_hosts} --worker_hosts={worker_hosts}
  worker:
    replicas: 2
    command: *command
