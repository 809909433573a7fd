"""Tensors between a worker and a ps."""

import ctypes.util
from collections.abc import Iterator
from functools import partial
from itertools import product

from benchmarks.figure import Figure, interleaved, ratio
from benchmarks.peer import Peers
from tfcluster import bench

_OPS = ["push", "pull"]
_SIZES = {"4KB": 4_000, "100KB": 10**5, "1MB": 10**6, "4MB": 4 * 10**6, "16MB": 16 * 10**6}
_SIZES |= {"128MB": 128 * 10**6, "1GB": 10**9}
_PAIRS = {
    "on one host / stock": ("tfcluster", "stock"),
    "over gRPC / stock with numpy": ("tfcluster-grpc", "stock-numpy"),
}


def _rates(size: str, *contenders: str, malloc: str = "auto") -> dict[str, float]:
    """In GB/s."""
    spec = {"jobs": {"ps": 1, "worker": 1}, "malloc": malloc}
    result = bench.ps(size=size, op=_OPS, contenders=contenders, spec=spec, seconds=0.5)
    rows = result.select(metric="aggregate")
    return {f"{row.contender} {size} {row.case['op']}": row.median / 1e9 for row in rows}


def shared_memory(peers: Peers) -> Iterator[Figure]:
    def ray() -> dict[str, float]:
        return {name: 0.128 / time for name, time in peers.run("ray_actor.py", 128_000_000).items()}

    small, large = (
        partial(_rates, "128MB", "tfcluster", "stock"),
        partial(_rates, "1GB", "tfcluster"),
    )
    found = interleaved(3, small, ray, large)
    for op in _OPS:
        ours = found[f"tfcluster 128MB {op}"]
        yield ratio(f"128 MB {op} / stock", ours, found[f"stock 128MB {op}"], "GB/s", at_least=3)
        yield ratio(f"128 MB {op} / Ray actor", ours, found[f"ray {op}"], "GB/s", at_least=1.15)
        yield ratio(f"1 GB {op} / 128 MB", found[f"tfcluster 1GB {op}"], ours, "GB/s", at_least=0.8)


def sizes(peers: Peers) -> Iterator[Figure]:
    def rates(chosen: list[str]) -> dict[str, float]:
        result = bench.ps(workers=1, ps=1, size=chosen, op=_OPS, contenders=contenders)
        rows = result.select(metric="aggregate")
        return {f"{r.contender} {r.case['size']} {r.case['op']}": r.median / 1e9 for r in rows}

    contenders = [name for pair in _PAIRS.values() for name in pair]
    *small, huge = _SIZES
    found = interleaved(3, partial(rates, small)) | rates([huge])
    for (label, pair), size, op in product(_PAIRS.items(), _SIZES, _OPS):
        ours, stock = (found[f"{name} {_SIZES[size]} {op}"] for name in pair)
        yield ratio(f"{size} {op} {label}", ours, stock, "GB/s", at_least=1)


def ps_memory(peers: Peers) -> Iterator[Figure]:
    for contender in ("tfcluster", "tfcluster-grpc"):
        for workers, target in ((1, 2.5), (8, 4.0)):
            result = bench.ps(
                workers=workers,
                ps=1,
                size="1GB",
                op="push",
                contenders=contender,
                repeats=1,
                warmup=0,
            )
            peak = result.one(metric="ps_peak_memory").median / 1e9
            name = f"ps peak for 1 GB, {workers} writing, {contender}"
            yield Figure(name, peak, " GB", at_most=target)


def malloc(peers: Peers) -> Iterator[Figure]:
    def rates(choice: str) -> dict[str, float]:
        found = _rates("128MB", "tfcluster-grpc", malloc=choice)
        return {f"{choice} {name.split()[-1]}": rate for name, rate in found.items()}

    choices = ["auto", "tcmalloc"] if ctypes.util.find_library("tcmalloc_minimal") else ["auto"]
    found = interleaved(3, *(partial(rates, choice) for choice in ["system", *choices]))
    for choice in choices:
        for op in _OPS:
            name = f"128 MB {op} over gRPC, malloc {choice} / system"
            yield ratio(name, found[f"{choice} {op}"], found[f"system {op}"], "GB/s")
