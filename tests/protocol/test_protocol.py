import contextlib
import json
import math
import socket
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfcluster.protocol import messages as m
from tfcluster.protocol.payloads.pickling import pack_call
from tfcluster.protocol.payloads.pieces import unpack
from tfcluster.protocol.wire.channel import Channel
from tfcluster.protocol.wire.framing import Decoder, ProtocolError, encode
from tfcluster.system.event_loop import EventLoop

SEEDED = settings(derandomize=True, database=None, deadline=None)


def framed(header):
    return len(header).to_bytes(4, "big") + bytes(4) + header


@SEEDED
@given(st.text(), st.binary(), st.integers(1, 50))
def test_messages_survive_any_cutting_of_the_stream(text, data, step):
    sent = [m.Output(text + "\udcff", data), m.Open(text, {text: text}), m.Release()]
    stream, decoder = b"".join(part for message in sent for part in encode(message)), Decoder()
    pieces = (stream[at : at + step] for at in range(0, len(stream), step))
    assert [message for piece in pieces for message in decoder.feed(piece)] == sent


@SEEDED
@given(st.binary(max_size=40) | st.sampled_from([b"[]", b'["Ready"]', b'["No"]', b"1", b"[[]]"]))
def test_a_header_that_is_no_message_gives_only_our_error(header):
    with pytest.raises(ProtocolError):
        Decoder().feed(framed(header))


@pytest.mark.parametrize(
    "header",
    [
        ["Started", "worker:0", "1"],
        ["Started", None, 1],
        ["Ready", *["worker:0"] * 9],
        ["Signal", "worker:0", "SIGKILL", 0],
        ["CallResult", "worker:0", 1, ["text or null"]],
        ["Output"],
        {"Released": 1},
    ],
)
def test_fields_that_do_not_fit_the_kind_never_reach_a_receiver(header):
    with pytest.raises(ProtocolError):
        Decoder().feed(framed(json.dumps(header).encode()))


@pytest.mark.parametrize("kind", m.Message.__subclasses__())
def test_every_kind_of_message_can_be_sent(kind):
    def sample(name):
        values = {"str": "a", "int": 1, "float": math.inf, "bool": True, "bytes": b"\0"}
        return (values | {"list": [], "dict": {}}).get(name)

    message = kind(*(sample(getattr(each.type, "__name__", None)) for each in fields(kind)))
    assert Decoder().feed(b"".join(encode(message))) == [message]


@SEEDED
@given(st.integers(0, 90), st.integers(0, 4), st.binary(max_size=4), st.integers(1, 90))
def test_a_damaged_stream_gives_messages_or_our_error(at, lost, added, step):
    sent = [m.Exited("a:0", 1), m.Output("a:0", b"text"), m.Signal(["a:0"], "SIGTERM")]
    stream, decoder = b"".join(part for message in sent for part in encode(message)), Decoder()
    stream = stream[:at] + added + stream[at + lost :]
    with contextlib.suppress(ProtocolError):
        for start in range(0, len(stream), step):
            for message in decoder.feed(stream[start : start + step]):
                assert Decoder().feed(b"".join(encode(message))) == [message]


def test_deferred_messages_go_ahead_of_the_next_in_one_write_or_later_by_themselves():
    loop, (ours, theirs) = EventLoop(), socket.socketpair(type=socket.SOCK_SEQPACKET)
    first, second, third = (m.Ready(f"worker:{index}") for index in range(3))
    with ours, theirs:
        channel = Channel(loop, ours.fileno(), ours.fileno(), print, loop.stop)
        channel.defer(first, 1000)
        channel.send(second)
        assert Decoder().feed(theirs.recv(1000)) == [first, second]
        channel.defer(third, 0.001)
        loop.on_readable(theirs.fileno(), loop.stop)
        loop.run()
        assert Decoder().feed(theirs.recv(1000)) == [third]
    loop.close()


def test_arguments_are_sent_as_they_were_at_the_call():
    array = np.arange(1_000_000)
    pieces = pack_call(len, (array, array.reshape(1000, 1000).T), {})
    array[:] = 0
    _, (flat, transposed), _ = unpack(pieces)
    assert (flat[-1], transposed[0, 1], flat.flags.writeable) == (999_999, 1000, True)
