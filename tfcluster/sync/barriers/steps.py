"""The server's side of a barrier.

1. Each member has a slot: a key in the server's tables. Its step puts its arrival there, and then
   blocks on its wake-up queue.
2. The step that fills the last slot, or that gives up, ends the round. In one critical section it
   writes the outcome under the key of each waiter's queue, and clears the slots.
3. That step wakes the waiters, which fetch the outcome. If it is killed first, they find the
   outcome when they next look.

So there is no round number to get out of step, a restarted member's arrival replaces its first, and
nothing is kept for a barrier at which nobody waits.
"""

import struct
from dataclasses import dataclass

import tensorflow as tf

from tfcluster.sync.primitives import wake_up
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import Tensor, after, feed, raw
from tfcluster.sync.rpc.session import FeedsAndFetches

_LENGTH = struct.Struct("<I")
_ARRIVAL_ID = struct.Struct("<qq")


def framed(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def arrival_id(queue_key: int, sequence_number: int) -> bytes:
    """Comes first in an arrival, and tells its round from any other."""
    return _ARRIVAL_ID.pack(queue_key, sequence_number)


@dataclass
class RoundOutcome:
    verdict: bytes
    """Why a waiter gave up. It does not count if everyone arrived."""
    values: list[bytes | None]


def parse_outcome(text: bytes, index: int, own_id: bytes) -> RoundOutcome | None:
    """None if the text is not from the round that has this member's arrival."""
    frames, at = [], 0
    while at < len(text):
        (length,) = _LENGTH.unpack_from(text, at)
        at += _LENGTH.size + length
        frames.append(text[at - length : at])
    if len(frames) <= index + 1 or not frames[index + 1].startswith(own_id):
        return None
    return RoundOutcome(
        frames[0], [frame[_ARRIVAL_ID.size :] if frame else None for frame in frames[1:]]
    )


def _occupied() -> graph.HashTable:
    """For each filled slot, the key of its waiter's wake-up queue."""
    return graph.HashTable("barrier slots", tf.int64)


def _outcomes() -> graph.HashTable:
    return graph.HashTable("barrier outcomes")


def arrive(count: int, give_up: bool) -> FeedsAndFetches:
    """Fills a slot, then either waits to be woken or breaks the round. Fetches the outcome."""
    step_id, keys, words = feed(tf.int64), feed(tf.int64), feed(tf.string)
    queue_key, sequence_number = graph.unpack(step_id, 2)
    first_slot, slot = graph.unpack(keys, 2)
    arrival, handle, verdict = graph.unpack(words, 3)
    arrivals, handles = (
        graph.HashTable("barrier arrivals"),
        graph.HashTable("barrier wake-up handles"),
    )
    occupied, outcomes = _occupied(), _outcomes()
    flags = {}

    def fill_slot() -> list[Tensor]:
        return [
            occupied.put(slot, queue_key),
            arrivals.put(slot, arrival),
            handles.put(slot, handle),
        ]

    def end_round(slots: Tensor, waiters: Tensor) -> list[Tensor]:
        found = arrivals.get(slots, tf.constant(framed(b"")))
        outcome = tf.strings.join([verdict, raw.ReduceJoin(inputs=found, reduction_indices=0)])
        flags["handles"] = handles.get(slots, handle)
        with after(outcomes.put(waiters, tf.fill([count], outcome)), flags["handles"]):
            return [table.remove(slots) for table in (occupied, arrivals, handles)]

    slots = first_slot + tf.constant(list(range(count)), tf.int64)
    zero, axis = tf.constant(0, tf.int64), tf.constant(0)

    def section() -> list[Tensor]:
        flags["fresh"] = graph.once(graph.BRIEF, step_id, fill_slot)
        with after(flags["fresh"]):
            waiters = occupied.get(slots)
            over = raw.Greater(x=raw.Min(input=waiters, axis=axis), y=zero)
            if give_up:
                latest = tf.equal(graph.last_applied(graph.BRIEF).get(queue_key), sequence_number)
                over |= tf.equal(occupied.get(slot), queue_key) & latest
        flags["over"] = graph.when(over, lambda: end_round(slots, waiters))
        return [flags["over"]]

    def wake_all() -> list[Tensor]:
        return [wake_up.wake(each, flags["over"]) for each in graph.unpack(flags["handles"], count)]

    with after(graph.exclusive(graph.BRIEF, [queue_key, arrival, slots], section)):
        done = graph.when(flags["over"], wake_all)
    if not give_up:
        # A step that is sent again may have used up its wake-up already.
        with after(done):
            done = graph.when(flags["fresh"], lambda: [wake_up.listen(handle)])
    with after(done):
        return [step_id, keys, words], [outcomes.get(queue_key)]


def keep_waiting() -> FeedsAndFetches:
    queue_key, handle = feed(tf.int64), feed(tf.string)
    with after(wake_up.listen(handle)):
        return [queue_key, handle], [_outcomes().get(queue_key)]


def look() -> FeedsAndFetches:
    """Fetches the slots and then the outcome, which is written before the slots are cleared."""
    queue_key, slots = feed(tf.int64), feed(tf.int64)
    waiters = _occupied().get(slots)
    with after(waiters):
        return [queue_key, slots], [waiters, _outcomes().get(queue_key)]
