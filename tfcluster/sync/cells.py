"""Small JSON documents on a server, changed by compare-and-swap.

Locks and the catalog of variables are rules over these documents. The rules run in the client, and
a client holds nothing between two steps, so its death or pause never keeps others from a cell.
"""

import json
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfcluster.sync import graph
from tfcluster.sync.graph import after, feed, raw
from tfcluster.sync.lines import Line
from tfcluster.sync.link import Link, ints, strings
from tfcluster.sync.servers import Deadline, Servers
from tfcluster.sync.session import Plan

Document = dict[str, Any]
"""An empty one takes no room on the server."""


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

        `change` can be called again with a document that it has already changed. A right `guess`
        at the present document saves a step.
        """

        def work(line: Line) -> Document:
            seen = self._read(line) if guess is None else _spell(guess)
            confirmed = guess is None
            while True:
                wanted = _spell(change(_parse(seen)))
                if wanted == seen and confirmed:
                    return _parse(seen)
                keys, versions = ints(line.key, self._key), strings([seen, wanted])
                seen, confirmed = self._link.run(line, (_swap,), keys, versions)[0], True
                if seen == wanted:
                    return _parse(seen)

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
    return dict(json.loads(text)) if text else {}


def _read() -> Plan:
    key = feed(tf.int64)
    return [key], [graph.texts().get(key)]


def _export() -> Plan:
    return [], [graph.texts().values()]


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
