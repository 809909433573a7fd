"""An all-reduce of float32, beside torch's gloo."""

import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.figure import Figure, interleaved, ratio
from benchmarks.peer import Peers

_SIZES = {"4 KB": 4_000, "100 KB": 100_000, "100 MB": 100_000_000}
_ON_ONE_HOST = {"4 KB": 0.25, "100 KB": 0.25, "100 MB": 0.4}
_BETWEEN_HOSTS = {"4 KB": 0.75, "100 MB": 1.1}


def all_reduce(peers: Peers) -> Iterator[Figure]:
    for members, hosts in [(2, 1), (4, 1), (2, 2), (4, 4), (4, 2)]:
        case = members, hosts, *_SIZES.values()
        found = interleaved(
            3,
            partial(Peers(sys.executable).run, "all_reduce.py", "tfcluster", *case),
            partial(peers.run, "all_reduce.py", "gloo", *case),
        )
        where = f"{members} tasks on {hosts} host{'s' * (hosts > 1)}"
        for label, target in (_ON_ONE_HOST if hosts == 1 else _BETWEEN_HOSTS).items():
            ms = (found[f"{name} {_SIZES[label]}"] * 1e3 for name in ("tfcluster", "gloo"))
            yield ratio(f"{label} all-reduce, {where} / gloo", *ms, "ms", at_most=target)
        extra = found[f"tfcluster {_SIZES['100 MB']} memory"] / 1e6
        yield ratio(f"a member's extra memory, {where} / payload", extra, 100, "MB", at_most=2.5)
