import math

import msgpack
import pytest

from gradvitals_kernels import spans
from gradvitals_protocol import messages as m
from gradvitals_protocol.audit import GradientConflict, IdentityMismatch, ParamIdentity, RuntimeAudit, TensorConflict
from gradvitals_protocol.codec import VERSION, ProtocolError, VersionError, decode, encode
from gradvitals_protocol.incidents import Incident, Kind, Severity

INCIDENT = Incident(kind=Kind.NON_FINITE, severity=Severity.CRITICAL, step=1, last_step=2, where="é", message="m")
AUDIT = RuntimeAudit(
    zero_gradients=[ParamIdentity("model", "w")],
    tensor_conflicts=[TensorConflict("w", "shape", ["[1]", "[2]"])],
    gradient_conflicts=[GradientConflict(ParamIdentity("model", "b"), ["present"], ["rank 0"])],
    identity_mismatches=[IdentityMismatch("world_size", "1", "2")],
    first_non_finite_step=0,
)
EXAMPLES = [
    m.Hello("run", "stream", 1.5, 0, 1, "host", "0.1", 7),
    m.Step(1, m.Facts(2**53, loss=-math.inf, skipped=True, batch="b"), b"\0", bytes(64), None),
    m.Chunk(b"12345678"),
    m.Query(1, 2, 0.5, True),
    m.Welcome("http://127.0.0.1:1"),
    m.Ack(3),
    m.Alert(INCIDENT),
    m.Verdict(1, AUDIT, [INCIDENT]),
    m.Restart(),
    m.Refusal("no"),
    m.Notice(3, "unseen"),
    m.Pulse(2.5, "step (train.py:3)", True),
    m.HistogramRequest("w"),
    m.Urgent(),
    m.Query(1, 2, 0.5, True, m.Ending.CRASHED, "ValueError"),
    m.Step(3, m.Facts(0, time_s=1.5), b"\0", bytes(64), None, histogram=m.Histogram(0, [-3], [1], [2]), is_thin=True),
    m.Step(2, m.Facts(0), b"\0", None, bytes(8), m.Evidence([1.0, math.inf], 2, [0], bytes(64), [b"", bytes(8)])),
]


def test_every_message_survives_the_trip():
    layout = m.Layout(["w", "b"], ["[2]", None], ["float32", None], [m.PLAIN, m.Placement(1, 2, 0, 1, 2)])
    preview = m.Preview(layout, EXAMPLES[1])
    *others, decoded, previewed = decode(encode([*EXAMPLES, layout, preview]))
    assert others == EXAMPLES
    assert (repr(decoded), repr(previewed)) == (repr(layout), repr(preview))
    assert {type(message) for message in [*others, decoded, previewed]} == set(m.MESSAGES)


def test_the_wire_form_is_the_documented_one():
    frame = encode([m.Ack(3, 4, 5, 6), m.Query(1, 2, 0.5, True)])
    assert msgpack.unpackb(frame) == [1, [[6, [3, 4, 5, 6]], [4, [1, 2, 0.5, True, "clean", None]]]]


def test_fields_added_by_a_newer_peer_are_ignored():
    assert list(decode(msgpack.packb([VERSION, [[6, [3, 4, 5, 6, "new"]]]]))) == [m.Ack(3, 4, 5, 6)]


def test_fields_that_an_older_peer_lacks_get_their_defaults():
    assert list(decode(msgpack.packb([VERSION, [[6, [3]], [4, [1, 2, 0.5, True]]]]))) == [m.Ack(3), EXAMPLES[3]]


def test_a_frame_that_would_swell_in_memory_is_refused():
    [error] = decode(msgpack.packb([VERSION, [[0] * 100_000] * 50]))
    assert "over 4,000,000 values" in str(error)


def test_another_version_is_named():
    [error] = decode(msgpack.packb([VERSION + 1, "anything"]))
    assert isinstance(error, VersionError)
    assert f"version {VERSION + 1}" in str(error)


@pytest.mark.parametrize("bad", [[6, ["3"]], [6, [True]], [6, []], [6, 3], [99, []], "x", [1, [[1], [], [], []]]])
def test_a_malformed_message_does_not_take_its_neighbours_with_it(bad):
    first, error, last = decode(msgpack.packb([VERSION, [[6, [1]], bad, [6, [2]]]]))
    assert (first, type(error), last) == (m.Ack(1), ProtocolError, m.Ack(2))


@pytest.mark.parametrize("frame", [b"", b"\xc1", b"GET / HTTP/1.1", b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", b"\x01"])
def test_a_frame_of_junk_is_one_error(frame):
    assert [type(item) for item in decode(frame)] == [ProtocolError]


def test_the_kernels_and_the_wire_mark_absent_gradients_alike():
    assert (spans.ABSENT, spans.UNREADABLE) == (m.MISSING, m.UNOBSERVED)
