"""The server's side of a barrier.

Each member has a seat: a key under which its arrival lies while the round is open. The step that
fills the last seat, or that gives up, ends the round. It writes the outcome under the key of each
waiter's bell, clears the seats and rings. So there is no round number to get out of step, a second
arrival replaces the first, and nothing is kept for a barrier at which nobody waits.
"""

import struct
from dataclasses import dataclass

import tensorflow as tf

from tfcluster.sync.primitives import wake_up
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import Tensor, after, feed, raw
from tfcluster.sync.rpc.session import FeedsAndFetches

_LENGTH = struct.Struct("<I")
_STAMP = struct.Struct("<qq")


def framed(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def stamp(bell: int, ticket: int) -> bytes:
    """Starts an arrival, and tells its round from any other."""
    return _STAMP.pack(bell, ticket)


@dataclass
class RoundOutcome:
    verdict: bytes
    """Why a waiter gave up. It does not count if everyone arrived."""
    values: list[bytes | None]


def parse_outcome(text: bytes, index: int, own_stamp: bytes) -> RoundOutcome | None:
    """None if the text is from another round than the one that the stamp is of."""
    frames, at = [], 0
    while at < len(text):
        (length,) = _LENGTH.unpack_from(text, at)
        at += _LENGTH.size + length
        frames.append(text[at - length : at])
    if len(frames) <= index + 1 or not frames[index + 1].startswith(own_stamp):
        return None
    return RoundOutcome(
        frames[0], [frame[_STAMP.size :] if frame else None for frame in frames[1:]]
    )


def _seated() -> graph.HashTable:
    """The key of the bell of whoever is in each seat."""
    return graph.HashTable("barrier seats", tf.int64)


def _outcomes() -> graph.HashTable:
    return graph.HashTable("barrier outcomes")


def arrive(count: int, give_up: bool) -> FeedsAndFetches:
    """Takes a seat, then either waits for the bell or breaks the round. Fetches the outcome."""
    receipt, keys, words = feed(tf.int64), feed(tf.int64), feed(tf.string)
    bell, ticket = graph.unpack(receipt, 2)
    first_seat, seat = graph.unpack(keys, 2)
    arrival, handle, verdict = graph.unpack(words, 3)
    arrivals, handles = graph.HashTable("barrier arrivals"), graph.HashTable("barrier bell handles")
    seated, outcomes = _seated(), _outcomes()
    flags = {}

    def sit() -> list[Tensor]:
        return [seated.put(seat, bell), arrivals.put(seat, arrival), handles.put(seat, handle)]

    def end_round(seats: Tensor, waiters: Tensor) -> list[Tensor]:
        found = arrivals.get(seats, tf.constant(framed(b"")))
        outcome = tf.strings.join([verdict, raw.ReduceJoin(inputs=found, reduction_indices=0)])
        flags["handles"] = handles.get(seats, handle)
        with after(outcomes.put(waiters, tf.fill([count], outcome)), flags["handles"]):
            return [table.remove(seats) for table in (seated, arrivals, handles)]

    seats = first_seat + tf.constant(list(range(count)), tf.int64)
    zero, axis = tf.constant(0, tf.int64), tf.constant(0)

    def section() -> list[Tensor]:
        flags["fresh"] = graph.once(graph.BRIEF, receipt, sit)
        with after(flags["fresh"]):
            waiters = seated.get(seats)
            over = raw.Greater(x=raw.Min(input=waiters, axis=axis), y=zero)
            if give_up:
                latest = tf.equal(graph.receipts(graph.BRIEF).get(bell), ticket)
                over |= tf.equal(seated.get(seat), bell) & latest
        flags["over"] = graph.when(over, lambda: end_round(seats, waiters))
        return [flags["over"]]

    def ring_all() -> list[Tensor]:
        return [wake_up.ring(each, flags["over"]) for each in graph.unpack(flags["handles"], count)]

    with after(graph.exclusive(graph.BRIEF, [bell, arrival, seats], section)):
        done = graph.when(flags["over"], ring_all)
    if not give_up:
        # A step that is sent again may have had its ring already.
        with after(done):
            done = graph.when(flags["fresh"], lambda: [wake_up.listen(handle)])
    with after(done):
        return [receipt, keys, words], [outcomes.get(bell)]


def keep_waiting() -> FeedsAndFetches:
    bell, handle = feed(tf.int64), feed(tf.string)
    with after(wake_up.listen(handle)):
        return [bell, handle], [_outcomes().get(bell)]


def look() -> FeedsAndFetches:
    """Fetches who is seated and then the outcome, which is written before seats are cleared."""
    bell, seats = feed(tf.int64), feed(tf.int64)
    waiters = _seated().get(seats)
    with after(waiters):
        return [bell, seats], [waiters, _outcomes().get(bell)]
