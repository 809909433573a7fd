"""Small JSON documents on a server, changed by compare-and-swap.

The catalog of variables is a set of rules over these documents. The rules run in the client, and a
client holds nothing between two steps, so its death or pause never keeps others from a cell.

One change cannot conflict, so that a crowd of waiters takes a step each: joining the end of a
document's "waiters". The server adds a line to the text for that, and the next swap folds it in.
"""

import json
import random
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfcluster.sync import graph
from tfcluster.sync.graph import after, feed, raw
from tfcluster.sync.lines import Line
from tfcluster.sync.link import Link, ints, string, strings
from tfcluster.sync.servers import Deadline, Servers
from tfcluster.sync.session import Plan

Document = dict[str, Any]
"""An empty one takes no room on the server."""

_EAGER_TRIES = 2
_LONGEST_PAUSE = 0.2


class Cell:
    def __init__(self, servers: Servers, key: int, link: Link | None = None) -> None:
        self._servers = servers
        self._key = key
        self._link = link or servers.home

    def read(self, deadline: Deadline) -> Document:
        return _parse(self.read_text(deadline))

    def read_text(self, deadline: Deadline) -> bytes:
        return self._servers.call(self._link, self._read, deadline)

    def update(
        self,
        change: Callable[[Document], Document],
        deadline: Deadline,
        guess: Document | None = None,
    ) -> Document:
        """Replaces the document by `change(document)`, atomically, and returns the outcome.

        `change` can be called again with a document that it has already changed. If all it does is
        to add a waiter, that may go into a later document, which `change` then gets. A right
        `guess` at the present document saves a step.
        """

        def work(line: Line) -> Document:
            seen = self._read(line) if guess is None else _spell(guess)
            confirmed, start, conflicts = guess is None, time.monotonic(), 0
            while True:
                found = _parse(seen)
                wanted, keys = change(found), ints(line.key, self._key)
                if confirmed and wanted == found:
                    return found
                if confirmed and (waiter := _newcomer(found, wanted)):
                    seen = self._link.run(line, (_append,), keys, string(b"\n" + waiter))[0]
                    continue
                text = _spell(wanted)
                seen = self._link.run(line, (_swap,), keys, strings([seen, text]))[0]
                if seen == text:
                    return _parse(seen)
                conflicts, confirmed = conflicts + confirmed, True
                # Of tasks that swap at once only one succeeds, so all would take n * n steps. But
                # where there are waiters few swap, and a pause would keep them all waiting.
                if conflicts >= _EAGER_TRIES and "waiters" not in found:
                    time.sleep(random.uniform(0, min(time.monotonic() - start, _LONGEST_PAUSE)))
                    seen = self._read(line)

        return self._servers.call(self._link, work, deadline)

    def _read(self, line: Line) -> bytes:
        text: bytes = self._link.run(line, (_read,), ints(self._key))[0][0]
        return text


def documents_with(servers: Servers, field: str, deadline: Deadline) -> list[Document]:
    """The documents on the home server that have this field."""
    home = servers.home
    (texts,) = servers.call(home, lambda line: home.run(line, (_export,)), deadline)
    documents = (_parse(text) for text in texts if text.startswith(b'{"'))
    return [document for document in documents if field in document]


def _spell(document: Document) -> bytes:
    return json.dumps(document, sort_keys=True).encode() if document else b""


def _parse(text: bytes) -> Document:
    head, *joined = text.split(b"\n")
    document = dict(json.loads(head)) if head else {}
    for waiter in map(json.loads, joined):
        if waiter not in document.setdefault("waiters", []):  # a step can be sent again
            document["waiters"].append(waiter)
    return document


def _newcomer(before: Document, after: Document) -> bytes | None:
    """The last waiter, if that is the whole difference."""
    last = after.get("waiters", [])[-1:]
    joins = last and after == before | {"waiters": before.get("waiters", []) + last}
    return json.dumps(last[0]).encode() if joins else None


def _read() -> Plan:
    key = feed(tf.int64)
    return [key], [graph.texts().get(key)]


def _export() -> Plan:
    return [], [graph.texts().export()[1]]


def _append() -> Plan:
    keys, addition = feed(tf.int64), feed(tf.string)
    line, key = graph.unpack(keys, 2)
    texts, outcome = graph.texts(), []

    def append() -> list[graph.Tensor]:
        outcome.append(tf.strings.join([texts.get(key), addition]))
        return [texts.put(key, outcome[0])]

    with after(graph.exclusive(graph.BRIEF, line, [addition], append)):
        return [keys, addition], [raw.Identity(input=outcome[0])]


def _swap() -> Plan:
    keys, versions = feed(tf.int64), feed(tf.string)
    line, key = graph.unpack(keys, 2)
    old, new = graph.unpack(versions, 2)
    texts, empty = graph.texts(), tf.constant(b"")
    outcome = []

    def write() -> list[graph.Tensor]:
        return [
            graph.when(raw.Equal(x=new, y=empty), lambda: [texts.remove(key)]),
            graph.when(raw.NotEqual(x=new, y=empty), lambda: [texts.put(key, new)]),
        ]

    def swap() -> list[graph.Tensor]:
        with after(graph.when(raw.Equal(x=texts.get(key), y=old), write)):
            outcome.append(texts.get(key))
        return outcome

    with after(graph.exclusive(graph.BRIEF, line, [old], swap)):
        return [keys, versions], [raw.Identity(input=outcome[0])]
