"""Reads the ops out of what TensorFlow's profiler writes, an XSpace. Most of it is bookkeeping."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from tfcluster.tracing.events import (
    BLOCKED,
    FUNCTION,
    OP,
    TRANSFER,
    TraceEvent,
    is_transfer,
    lane_of,
    plain_op,
)

_CPU = "CPU:0"
_KERNEL = re.compile(r"([^\s:]+):(_?[A-Z]\w*)")
_EAGER = "EagerLocalExecute: "
_FUNCTION = re.compile(r"__(?:inference|forward|backward)_(.*?)(?:_\d+)?")
_BEGUN, _DONE = "ExecutorState::ProcessAsync::Start", "ExecutorState::ProcessAsync::Done"
_FEEDS_AND_FETCHES = ("_send_", "_recv_")  # they look like transfers, but move nothing


def events_in(space: Any, began: int) -> Iterator[TraceEvent]:
    """`began` is when the profile was started, in case that it does not say."""
    for plane in space.planes:
        began = _stats(plane, plane).get("profile_start_time", began)
    for plane in space.planes:
        if plane.name == "/host:CPU":
            yield from _on_host(plane, began)
        elif plane.name.startswith("/device:GPU:"):
            yield from _on_gpu(plane, began)


def _on_host(plane: Any, began: int) -> Iterator[TraceEvent]:
    names = {key: each.name for key, each in plane.event_metadata.items()}
    wanted = {
        key: name
        for key, name in names.items()
        if name in (_BEGUN, _DONE) or name.startswith(_EAGER) or _KERNEL.fullmatch(name)
    }
    begun: dict[int, tuple[int, str, str]] = {}
    done: dict[int, int] = {}
    for line in plane.lines:
        zero = _zero(line, began)
        eager: list[TraceEvent] = []
        kernels: list[TraceEvent] = []
        for raw in line.events:
            if (name := wanted.get(raw.metadata_id)) is None:
                continue
            start, duration = zero + raw.offset_ps // 1000, raw.duration_ps // 1000
            if name == _BEGUN:
                stats = _stats(plane, raw)
                begun[stats.get("_p", 0)] = (
                    start,
                    stats.get("name", ""),
                    stats.get("kernel_type", ""),
                )
            elif name == _DONE:
                done[_stats(plane, raw).get("_c", -1)] = start
            elif not name.startswith(_EAGER):
                node, op = name.split(":")
                kernels += _kernel(duration, start, node, op, OP)
            elif function := _FUNCTION.fullmatch(op := name.removeprefix(_EAGER)):
                yield TraceEvent(duration, start, "tf.function", FUNCTION, function[1])
            else:
                eager += _kernel(duration, start, "eager", op, OP)
        yield from eager
        yield from _outside(kernels, eager)
    for key, (start, node, op) in begun.items():
        if key in done and op:
            yield from _kernel(max(done[key] - start, 0), start, node, op, BLOCKED)


def _kernel(duration: int, start: int, node: str, op: str, kind: str) -> Iterator[TraceEvent]:
    if not node.startswith(_FEEDS_AND_FETCHES):
        kind = TRANSFER if is_transfer(op) else kind
        # A collective op is a barrier too, though it does not say among whom.
        members = () if op.startswith("Collective") and node != "eager" else None
        yield TraceEvent(
            duration, start, lane_of(_CPU, kind), kind, plain_op(op), node, members=members
        )


def _outside(kernels: list[TraceEvent], eager: list[TraceEvent]) -> Iterator[TraceEvent]:
    """An eager op that takes long is recorded twice: as a call, and within that as a kernel."""
    calls = sorted((call.start, call.start + call.duration, call.name) for call in eager)
    for kernel in kernels:
        place = bisect_right(calls, kernel.start, key=lambda call: call[0]) - 1
        if place < 0 or calls[place][1] < kernel.start or calls[place][2] != kernel.name:
            yield kernel


def _on_gpu(plane: Any, began: int) -> Iterator[TraceEvent]:
    device = plane.name.removeprefix("/device:")
    for line in plane.lines:
        for raw in line.events if line.name.startswith("Stream") else ():
            kernel = plane.event_metadata[raw.metadata_id].name
            kind = TRANSFER if kernel.startswith("Memcpy") else OP
            op = str(_stats(plane, raw).get("tf_op", "")).rpartition(":")[2] if kind == OP else ""
            start, duration = _zero(line, began) + raw.offset_ps // 1000, raw.duration_ps // 1000
            yield TraceEvent(duration, start, lane_of(device, kind), kind, op or kernel, kernel)


def _zero(line: Any, began: int) -> int:
    """A line's time counts either from the profile's start, or from the epoch."""
    return int(line.timestamp_ns + (began if line.timestamp_ns < began // 2 else 0))


def _stats(plane: Any, holder: Any) -> dict[str, Any]:
    found = {}
    for stat in holder.stats:
        if field := stat.WhichOneof("value"):
            value = getattr(stat, field)
            name = plane.stat_metadata[stat.metadata_id].name
            found[name] = plane.stat_metadata[value].name if field == "ref_value" else value
    return found
