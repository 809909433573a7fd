import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfcluster.protocol import messages as m
from tfcluster.protocol.framing import Decoder, ProtocolError, encode
from tfcluster.protocol.pieces import unpack
from tfcluster.protocol.shipping import pack_call

SEEDED = settings(derandomize=True, database=None, deadline=None)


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
        list(Decoder().feed(len(header).to_bytes(4, "big") + bytes(4) + header))


def test_arguments_are_sent_as_they_were_at_the_call():
    array = np.arange(1_000_000)
    pieces = pack_call(len, (array, array.reshape(1000, 1000).T), {})
    array[:] = 0
    _, (flat, transposed), _ = unpack(pieces)
    assert (flat[-1], transposed[0, 1], flat.flags.writeable) == (999_999, 1000, True)
