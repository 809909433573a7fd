import argparse

from benchmarks import (
    checkpoints,
    data_path,
    hosts,
    launcher,
    queues,
    shared_state,
    tracing,
    training,
)
from benchmarks.peer import Peers
from benchmarks.runner import run_groups

GROUPS = {
    "startup": launcher.startup,
    "calls": launcher.calls,
    "barriers": shared_state.barriers,
    "scalars": shared_state.scalars,
    "queues": queues.queues,
    "checkpoints": checkpoints.many_scalars,
    "shared-memory": data_path.shared_memory,
    "grpc": data_path.grpc,
    "ps-memory": data_path.ps_memory,
    "malloc": data_path.malloc,
    "training": training.training,
    "hosts": hosts.hosts,
    "tracing": tracing.tracing,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "--peers", default=".venv-bench/bin/python", help="a Python that has Ray and torch"
)
run_groups(parser, GROUPS, lambda options: Peers(options.peers))
