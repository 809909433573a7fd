import argparse
import sys

from benchmarks import data_path, hosts, launcher, shared_state, tracing, training
from benchmarks.peer import Peers

GROUPS = {
    "startup": launcher.startup,
    "calls": launcher.calls,
    "barriers": shared_state.barriers,
    "scalars": shared_state.scalars,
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
parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; default: all")
options = parser.parse_args()
if unknown := set(options.groups) - set(GROUPS):
    parser.error(f"no such group: {', '.join(unknown)}")

missed = 0
for name in options.groups or GROUPS:
    print(f"# {name}", flush=True)
    for figure in GROUPS[name](Peers(options.peers)):
        print(figure, flush=True)
        missed += figure.missed
sys.exit(f"{missed} targets were missed." if missed else 0)
