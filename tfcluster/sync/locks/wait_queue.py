"""A lock as a text on the home server: a line for its holder, then one for each waiter in order.

The first line is blank while the lock is free, and a lock that nobody wants takes no room. An edit
compares and swaps only the front of the text, and may add to its end. So joining conflicts with
nothing, and passing the lock on takes as many steps however many wait. Only the answer grows.
"""

import json
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import NamedTuple

import tensorflow as tf

from tfcluster.peers import Owner
from tfcluster.sync.operations.call_threads import CallThread, key_of
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import Tensor, after, feed, raw
from tfcluster.sync.rpc.link import ints, strings
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.rpc.session import FeedsAndFetches

NOBODY = b"\n"


class Contender(NamedTuple):
    id: str
    task: str
    attempt: int
    child: str
    wake_up: str
    """The address of its wake-up queue."""

    @property
    def owner(self) -> Owner:
        return Owner(self.task, self.attempt, self.child)

    @property
    def line(self) -> bytes:
        return json.dumps(self).encode() + b"\n"


class Edit(NamedTuple):
    """If the text starts with `old`, that becomes `new`, and `tail` goes to the end."""

    old: bytes = b""
    new: bytes = b""
    tail: bytes = b""


class WaitQueue:
    """The text at one moment. It is parsed only as far as it is asked about."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        first = BytesIO(text).readline().strip()
        self.holder = Contender(*json.loads(first)) if first else None

    def waiters(self) -> Iterator[Contender]:
        lines = BytesIO(self.text)
        lines.readline()
        return (Contender(*json.loads(line)) for line in lines)

    def through(self, entry: Contender) -> bytes:
        """The front of the text, up to the end of this entry. Empty if it is not there."""
        before, found, _ = self.text.partition(entry.line)
        return before + found if found else b""


def edit_queue(
    servers: Servers,
    name: str,
    first: Edit,
    then: Callable[[WaitQueue], Edit | None],
    deadline: Deadline,
) -> WaitQueue:
    """Tries `first`, and then each edit that `then` asks for. Returns the queue as it left it."""
    key = key_of("lock", name)

    def work(thread: CallThread) -> WaitQueue:
        edit = first
        while True:
            feeds = ints(key, len(edit.old)), strings(edit)
            queue = WaitQueue(
                servers.run_once(servers.home, graph.BRIEF, thread, (_edit,), *feeds)[0]
            )
            if (following := then(queue)) is None:
                return queue
            edit = following

    return servers.call(servers.home, work, deadline)


def _edit() -> FeedsAndFetches:
    step_id, numbers, words = feed(tf.int64), feed(tf.int64), feed(tf.string)
    key, length = graph.unpack(numbers, 2)
    old, new, tail = graph.unpack(words, 3)
    texts = graph.HashTable("locks")

    def write(text: Tensor) -> list[Tensor]:
        rest = raw.Substr(input=text, pos=length, len=tf.constant(-1, tf.int64))
        edited = raw.StringJoin(inputs=[new, rest, tail])
        unwanted = raw.Equal(x=edited, y=tf.constant(NOBODY))
        return [
            graph.when(unwanted, lambda: [texts.remove(key)]),
            graph.when(~unwanted, lambda: [texts.put(key, edited)]),
        ]

    def compare() -> list[Tensor]:
        text = texts.get(key)
        front = raw.Substr(input=text, pos=tf.constant(0, tf.int64), len=length)
        return [graph.when(raw.Equal(x=front, y=old), lambda: write(text))]

    def section() -> Tensor:
        with after(graph.once(graph.BRIEF, step_id, compare)):
            return texts.get(key)

    edited = graph.exclusive_value(graph.BRIEF, [step_id, key, old], section)
    return [step_id, numbers, words], [edited]
