"""The server's side of a queue.

A queue is a run of keys in the server's tables: its head and tail, whether it is closed, a list of
waiters for each side, and a slot for each item. TensorFlow's own FIFOQueue would not do: a dequeue
that blocks swallows the next item if its client is frozen, and one that is sent again takes two.

1. An attempt to put or get never blocks. It is one critical section, so it runs whole or not at
   all.
2. The first n waiters of a side have a right to its n free slots or items. An attempt succeeds if
   it is among them, or if some are left over. Otherwise it joins the end of the list.
3. A success gives one more waiter of the other side that right, and wakes it.
4. Each attempt leaves a receipt under its sender's key. One that is sent again only fetches that.

An item moves only when a client that is running asks for it. So a waiter that is dead or frozen
holds nothing but its place in the list, from which anyone may drop it.
"""

from typing import Literal

import tensorflow as tf

from tfcluster.sync.primitives import wake_up
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import BRIEF, Tensor, after, feed, raw
from tfcluster.sync.rpc.session import FeedsAndFetches

Side = Literal["put", "get"]
OTHER_SIDE: dict[Side, Side] = {"put": "get", "get": "put"}

MUST_WAIT, CLOSED = b"", b"closed"
"""The receipts of attempts that failed. That of a success is the item's number, and for a get the
item after it."""

NO_WAITER = b""
"""In a waiter's place, for an attempt that is not to join the list."""

NUMBER_BYTES = 19  # the digits of an int64

# Each part lies this far from the queue's key in its table, and an item as far as its slot.
_COUNTS = _HEAD, _TAIL, _IS_CLOSED = range(3)
_FRESH = 3  # the first slot that no item has been taken from, as of the last put-back
_WAITERS: dict[Side, int] = {"put": 0, "get": 1}


def _int(value: int | list[int]) -> Tensor:
    return tf.constant(value, tf.int64)


def _queue_key() -> tuple[Tensor, Tensor]:
    """The feed, which is a vector of one, and the key in it."""
    fed = feed(tf.int64)
    return fed, graph.unpack(fed, 1)[0]


def _counts() -> graph.HashTable:
    return graph.HashTable("queue counts", tf.int64)


def _items() -> graph.HashTable:
    return graph.HashTable("queue items")


def _receipts() -> graph.HashTable:
    return graph.HashTable("queue receipts")


def _request() -> tuple[list[Tensor], Tensor, Tensor, Tensor, Tensor]:
    """The feeds of a request's step, and its step id, sender, key and capacity.

    All numbers share one feed and all strings another, since each feed costs as much as many ops.
    """
    numbers, words = feed(tf.int64), feed(tf.string)
    sender, sequence_number, key, capacity = graph.unpack(numbers, 4)
    return [numbers, words], raw.Pack(values=[sender, sequence_number]), sender, key, capacity


class _Waiters:
    """The lists of waiters: serialized vectors of strings that begin with a wake-up handle."""

    def __init__(self) -> None:
        self._lists = graph.HashTable("queue waiters")
        self.nobody = tf.constant(tf.make_tensor_proto([], tf.string, [0]).SerializeToString())

    def texts(self, key: Tensor) -> dict[Side, Tensor]:
        found = self._lists.get(key + _int(list(_WAITERS.values())), self.nobody)
        return dict(zip(_WAITERS, graph.unpack(found, 2), strict=True))

    def read(self, key: Tensor, side: Side) -> Tensor:
        return _parse(self.texts(key)[side])

    def write(self, key: Tensor, side: Side, waiters: Tensor) -> Tensor:
        """An empty list is always stored as `nobody`, so that one comparison can tell."""
        text = raw.SelectV2(
            condition=tf.size(waiters) > 0, t=raw.SerializeTensor(tensor=waiters), e=self.nobody
        )
        return self._lists.put(key + _WAITERS[side], text)

    def drop(self, key: Tensor, side: Side, unwanted: Tensor) -> Tensor:
        return self.write(key, side, raw.ListDiff(x=self.read(key, side), y=unwanted).out)


def _parse(waiters: Tensor) -> Tensor:
    return raw.ParseTensor(serialized=waiters, out_type=tf.string)


def attempt(side: Side, handle_bytes: int) -> FeedsAndFetches:
    """Puts or gets one item, or else joins the waiters. Fetches the receipt.

    Most attempts find nobody waiting, so the ops that work on a list of waiters are then skipped.
    """
    feeds, step_id, sender, key, capacity = _request()
    me, item = graph.unpack(feeds[1], 2)
    counts, items, receipts, waiters = _counts(), _items(), _receipts(), _Waiters()
    zero, one, count_keys = _int(0), _int(1), key + _int(list(_COUNTS))
    made: dict[str, Tensor] = {}

    def append(tail: Tensor) -> list[Tensor]:
        number = raw.AsString(input=tail, width=NUMBER_BYTES, fill="0")
        return [
            items.put(key + tail, raw.StringJoin(inputs=[number, item])),
            counts.put(key + _TAIL, tail + one),
            receipts.put(sender, number),
        ]

    def take(head: Tensor) -> list[Tensor]:
        slot = key + head
        with after(receipts.put(sender, items.get(slot))):
            return [items.remove(slot), counts.put(key + _HEAD, head + one)]

    def decide() -> list[Tensor]:
        head, tail, closed = graph.unpack(counts.get(count_keys), 3)
        size = tail - head
        room = capacity - size
        available, made["next"] = (room * (one - closed), size) if side == "put" else (size, room)
        texts = waiters.texts(key)

        def update_list() -> Tensor:
            """Returns this attempt's place in the list, and keeps it there if it has to wait."""
            mine = raw.Pack(values=[me])
            joined = raw.Unique(x=tf.concat([_parse(texts[side]), mine], 0), out_idx=tf.int64)
            place = joined.idx[-1]
            leaving = raw.SelectV2(condition=place < available, t=mine, e=[NO_WAITER])
            with after(waiters.write(key, side, raw.ListDiff(x=joined.y, y=leaving).out)):
                return raw.Identity(input=place)

        def succeed() -> list[Tensor]:
            made["others"] = raw.Identity(input=texts[OTHER_SIDE[side]])
            return [*(append(tail) if side == "put" else take(head)), made["others"]]

        def fail() -> list[Tensor]:
            over = closed > 0 if side == "put" else (closed > 0) & tf.equal(size, 0)
            return [receipts.put(sender, raw.SelectV2(condition=over, t=CLOSED, e=MUST_WAIT))]

        # With something available and nobody waiting, its place is 0 and the list stays empty.
        unopposed = raw.Equal(x=texts[side], y=waiters.nobody) & (available > zero)
        opposed, first = raw.Switch(data=zero, pred=unopposed)
        with after(raw.Identity(input=opposed)):
            place = update_list()
        succeeds = raw.Merge(inputs=[place, first]).output < available
        return [graph.when(succeeds, succeed), graph.when(~succeeds, fail)]

    def section() -> Tensor:
        with after(graph.once(BRIEF, step_id, decide)):
            return receipts.get(sender)

    def wake_next() -> list[Tensor]:
        others, place = _parse(made["others"]), made["next"]

        def wake() -> list[Tensor]:
            handle = raw.Substr(input=tf.gather(others, place), pos=0, len=handle_bytes)
            return [wake_up.wake(handle, tf.constant(True))]

        return [graph.when((place >= zero) & (place < tf.size(others, tf.int64)), wake)]

    receipt = graph.exclusive_value(BRIEF, [step_id, me], section)
    # Outside the section, since a queue op can be cancelled. Unless the attempt succeeded just now,
    # these ops have no inputs, and are skipped.
    with after(receipt):
        woken = graph.when(raw.NotEqual(x=made["others"], y=waiters.nobody), wake_next)
    return feeds, [receipt, woken.op]


def leave(side: Side) -> FeedsAndFetches:
    """Leaves the waiters. Fetches the receipt of the attempt with this step id, and if that has not
    run, makes it void."""
    feeds, step_id, sender, key, _ = _request()
    receipts = _receipts()

    def section() -> Tensor:
        voided = graph.once(BRIEF, step_id, lambda: [receipts.put(sender, MUST_WAIT)])
        with after(voided, _Waiters().drop(key, side, feeds[1])):
            return receipts.get(sender)

    return feeds, [graph.exclusive_value(BRIEF, feeds, section)]


def drop(side: Side) -> FeedsAndFetches:
    (fed_key, key), unwanted = _queue_key(), feed(tf.string)
    inputs = [fed_key, unwanted]
    return inputs, [graph.exclusive(BRIEF, inputs, lambda: [_Waiters().drop(key, side, unwanted)])]


def put_back() -> FeedsAndFetches:
    """Returns an item to the front, even of a queue that is full or closed.

    Others may have been put back before it. They are sorted by their numbers, so that they come out
    again in the order in which they went in.
    """
    feeds, step_id, _, key, _ = _request()
    counts, items, item = _counts(), _items(), feeds[1]

    def insert() -> list[Tensor]:
        keys = key + _int([_HEAD, _FRESH])
        head, fresh = graph.unpack(counts.get(keys), 2)
        fresh = tf.maximum(fresh, head)
        returned = tf.concat([items.get(key + tf.range(head, fresh)), item], 0)
        digits = raw.Substr(input=returned, pos=0, len=NUMBER_BYTES)
        numbers = raw.StringToNumber(string_tensor=digits, out_type=tf.int64)
        order = raw.TopKV2(input=-numbers, k=tf.size(numbers)).indices
        return [
            items.put(key + tf.range(head - 1, fresh), tf.gather(returned, order)),
            counts.put(keys, tf.stack([head - 1, fresh])),
        ]

    return feeds, [graph.exclusive(BRIEF, feeds, lambda: [graph.once(BRIEF, step_id, insert)])]


def close() -> FeedsAndFetches:
    step_id, (fed_key, key) = feed(tf.int64), _queue_key()

    def mark() -> list[Tensor]:
        return [graph.once(BRIEF, step_id, lambda: [_counts().put(key + _IS_CLOSED, _int(1))])]

    return [step_id, fed_key], [graph.exclusive(BRIEF, [step_id, key], mark)]


def look() -> FeedsAndFetches:
    """Fetches the head, the tail and whether it is closed, and the waiters to put and to get."""
    (fed_key, key), waiters = _queue_key(), _Waiters()
    found: list[Tensor] = []

    def read() -> list[Tensor]:
        found.append(_counts().get(key + _int(list(_COUNTS))))
        found.extend(waiters.read(key, side) for side in _WAITERS)
        return found

    with after(graph.exclusive(BRIEF, [key], read)):
        return [fed_key], [raw.Identity(input=each) for each in found]
