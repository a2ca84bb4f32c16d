import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.address import Address
from registry.expiry import ExpiryTable
from registry.messages import (
    BadMessage,
    Goodbye,
    GroupOffer,
    Heartbeat,
    RankReport,
    Role,
    Step,
    decode_answer,
    decode_registration,
    decode_step,
    encode,
    encode_peers,
)

HERE = Address("10.0.0.2", 20001)


def frames(**fields):
    return [msgpack.packb({"http_address": "10.0.0.2:20001", **fields})]


def test_the_original_messages():
    assert decode_registration(frames(type="DP")) == Heartbeat(Role.RANK, HERE)
    assert decode_registration(frames(type="DP", dp_rank="0")) == Heartbeat(Role.RANK, HERE)
    assert decode_registration(frames(type="P", zmq_address="host:a,notify:1")) == Heartbeat(
        Role.PREFILL, HERE, zmq_address="host:a,notify:1"
    )
    assert decode_step(frames(info="notify_step")) == Step(HERE)


@pytest.mark.parametrize(("sent", "number"), [(0, 0), (7, 7), ("7", None), (True, None)])
def test_a_step_number_is_optional(sent, number):
    assert decode_step(frames(info="notify_step", step=sent)) == Step(HERE, number)


def test_a_list_of_peers_survives_the_wire():
    peers = [HERE, Address("::1", 9)]
    assert decode_answer([encode_peers(peers)]) == tuple(peers)


@pytest.mark.parametrize(
    ("message", "wire_type"),
    [
        (Heartbeat(Role.DECODE, HERE, "z:1", "i", ranks=(RankReport("r:1", "up"),)), "D"),
        (Heartbeat(Role.DECODE, HERE, ready=False, reason="loading"), "STANDBY"),
        (Heartbeat(Role.DECODE, HERE, group=GroupOffer("g", 7)), "D"),
        (Goodbye(Role.DECODE, HERE, "i"), "GOODBYE"),
    ],
)
def test_ours_round_trip_and_only_a_ready_one_looks_like_an_offer(message, wire_type):
    assert decode_registration([encode(message)]) == message
    assert msgpack.unpackb(encode(message))["type"] == wire_type


def test_unknown_keys_and_an_absurd_load_are_ignored():
    message = frames(type="D", version="9.1", future={"a": 1}, load={"r:1": {"ceiling": -1}})
    heartbeat = decode_registration(message)
    assert (heartbeat, heartbeat.load) == (Heartbeat(Role.DECODE, HERE), {})


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ([b""], "malformed"),
        ([b"\xc1"], "malformed"),
        ([b"\x91" * 5000], "malformed"),
        ([msgpack.packb([1])], "malformed"),
        ([b"", *frames(type="D")], "malformed"),
        (frames(type="D", http_address=None), "malformed"),
        (frames(type=["D"]), "malformed"),
        (frames(type="D", dp_size=0), "malformed"),
        (frames(type="D", link={"port": 7, "version": "one"}), "malformed"),
        (frames(type="X"), "unknown"),
        (frames(type="GOODBYE"), "unknown"),
        (frames(type="D", padding="x" * 70000), "oversized"),
    ],
)
def test_bad_messages(message, kind):
    with pytest.raises(BadMessage) as caught:
        decode_registration(message)
    assert caught.value.kind == kind


VALUES = st.recursive(
    st.sampled_from([None, True, 1, b"D", "D", "STANDBY", "notify_step", "a:1"]) | st.text(),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["address", "state", "dp_size"]), inner)
    ),
    max_leaves=5,
)
KEYS = st.sampled_from(
    ["type", "role", "info", "http_address", "ready", "ranks", "link", "dp_size"]
)


@given(st.binary() | st.dictionaries(KEYS, VALUES).map(msgpack.packb))
def test_any_bytes_are_a_message_or_a_bad_message(data):
    for decode, kinds in ((decode_registration, (Heartbeat, Goodbye)), (decode_step, Step)):
        try:
            assert isinstance(decode([data]), kinds)
        except BadMessage:
            continue


def test_a_key_expires_after_its_last_renewal():
    table = ExpiryTable(10)
    assert table.next_expiry(now=0) == 10
    table.renew("a", now=0)
    table.renew("b", now=1)
    table.renew("a", now=5)
    assert table.next_expiry(now=5) == 11
    assert table.expire(now=10.9) == []
    assert table.expire(now=11) == ["b"]
    table.release("a")
    assert table.expire(now=100) == []
