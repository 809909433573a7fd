"""A table on the launcher's TensorFlow server, with a report and an order for each task."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, TypeVar

from tfcluster.kubernetes.runtime.orders import Order, Report

BOARD_TASK = "tfcluster_launcher:0"
_BRISK, _BRISK_FOR, _CALM = 0.1, 5.0, 2.0

Post = TypeVar("Post", Report, Order)


def quieten_tensorflow() -> None:
    """This process only passes notes, and its log is the task's. Copy the environment first."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")


class Board:
    """Its methods raise TensorFlow's errors, and can block for ever."""

    def __init__(self, address: str, timeout: float) -> None:
        import tensorflow as tf

        from tfcluster.sync.rpc import graph
        from tfcluster.sync.rpc.session import FeedsAndFetches, Session

        def exchange() -> FeedsAndFetches:
            table = graph.HashTable("pods", tf.string)
            keys, texts, wanted = map(graph.feed, (tf.int64, tf.string, tf.int64))
            with graph.after(table.put(keys, texts)):
                return [keys, texts, wanted], [table.get(wanted)]

        self._step = Session(address, [BOARD_TASK], timeout).compile(exchange)

    def report(self, seat: int, report: Report) -> Order | None:
        (text,) = self._exchange({2 * seat: report}, [2 * seat + 1])
        return _parse(Order, text)

    def order(self, orders: Mapping[int, Order], seats: int) -> list[Report | None]:
        posts = {2 * seat + 1: order for seat, order in orders.items()}
        return [_parse(Report, text) for text in self._exchange(posts, range(0, 2 * seats, 2))]

    def _exchange(self, posts: Mapping[int, Report | Order], wanted: Sequence[int]) -> Any:
        import tensorflow as tf

        from tfcluster.sync.rpc.link import ints, strings

        texts = [json.dumps(asdict(post)).encode() for post in posts.values()]
        feeds = ints(*posts), strings(texts), ints(*wanted)
        try:
            return self._step(*feeds)[0]
        except tf.errors.AbortedError:  # a healthy server refuses about one step in 100,000
            return self._step(*feeds)[0]


class Pace:
    """Looks often while things happen. Otherwise seldom, as one server answers every pod."""

    def __init__(self, heartbeat: float, brisk: float = _BRISK) -> None:
        self._calm = min(_CALM, heartbeat / 8)
        self._brisk = min(brisk, self._calm)
        self.hurry()

    def hurry(self) -> None:
        self._brisk_until = time.monotonic() + _BRISK_FOR

    @property
    def pause(self) -> float:
        return self._brisk if time.monotonic() < self._brisk_until else self._calm


def _parse(kind: type[Post], text: bytes) -> Post | None:
    """Skips fields of another version, so that the launcher can still name that version."""
    if not text:
        return None
    posted = json.loads(text)
    return kind(**{each.name: posted[each.name] for each in fields(kind) if each.name in posted})
