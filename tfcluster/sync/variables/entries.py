"""The catalog as stored on the home server: one document for each variable's name.

A document goes through these forms, and may also list "waiters":

    {}                                    nobody has made the variable
    {"claim": ...}                        a task is initializing it
    {"blocks", "layout", "variable"}      it exists
    {"deleted": <the form above>}         its blocks are being freed
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.sync.operations.call_threads import key_of
from tfcluster.sync.primitives.register import Document, Register
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.link import padded_name
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.values.layout import Layout

TABLE = "catalog"


def register_of(servers: Servers, name: str) -> Register:
    return Register(servers, TABLE, key_of(name))


def published(name: str, layout: Layout) -> Document:
    blocks = (_label(b.server, layout.dtype) + padded_name(b.name) for b in layout.blocks)
    return {"blocks": " ".join(blocks), "layout": layout.to_document(), "variable": name}


def holds(entry: Document, layout: Layout) -> bool:
    """Whether the variable exists, and is not a later one of the same name."""
    return "variable" in entry and entry["layout"]["id"] == layout.id


def layouts_in(entries: Iterable[Document]) -> dict[str, Layout]:
    """Of the variables that exist, in the order of their names."""
    documents = {entry["variable"]: entry["layout"] for entry in entries if "variable" in entry}
    return {name: Layout.from_document(documents[name]) for name in sorted(documents)}


def listed_blocks(texts: graph.Tensor) -> graph.Tensor:
    """For a step: the words of "blocks" in all entries. Keys are sorted, so that one is first."""
    lists = tf.strings.regex_replace(texts, r'(?s)^(?:\{"blocks": "([^"]*)")?.*$', r"\1")
    return graph.raw.StringSplit(input=lists, delimiter=" ").values


def names_among(blocks: graph.Tensor, server: int, dtype: np.dtype[Any]) -> graph.Tensor:
    """For a step: the padded names of the `listed_blocks` that have this server and dtype."""
    label = _label(server, dtype)
    chosen = tf.gather_nd(blocks, tf.where(tf.strings.regex_full_match(blocks, label + ".*")))
    return tf.strings.substr(chosen, len(label), -1)


def _label(server: int, dtype: np.dtype[Any]) -> str:
    return f"{server}:{dtype.name}:"
