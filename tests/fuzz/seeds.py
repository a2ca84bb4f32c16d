"""Valid inputs from which the fuzzer starts."""

from pathlib import Path

from proxy_core.link import records
from registry.address import Address
from registry.messages import GroupOffer, Heartbeat, LinkOffer, LoadReport, RankReport, Role, encode

_STREAMS = sorted((Path(__file__).parents[1] / "fixtures" / "parsed").glob("*.sse"))
_EVENTS = [event for path in _STREAMS for event in path.read_bytes().split(b"\n\n")]
_HEARTBEAT = Heartbeat(
    Role.DECODE,
    Address("a", 1),
    incarnation="x",
    ranks=(RankReport("b:2", "up", "b:3", 2),),
    link=LinkOffer(4, 1),
    group=GroupOffer("g", 5),
    load={"b:2": LoadReport(9, by_sender={"f": (1, 2)})},
)
_RECORDS = [
    records.Open(1, b"/", [(b"a", b"b")], 3),
    records.Head(1, 200, []),
    records.Tokens([1], [b"x"], [b"y"]),
    records.Fail(1, 502, "no", "died"),
]
_POST = b"POST /v1/completions?a=b HTTP/1.1\r\nHost: x\r\n"
_REQUESTS = [
    _POST + b'Content-Length: 7\r\nAccept: */*\r\n\r\n{"a":1}',
    _POST + b"content-length: 2\r\nexpect: 100-continue\r\nconnection: keep-alive\r\n\r\n{}",
    _POST + b"content-length: 2\r\nconnection: close\r\n\r\n{}",
    _POST + b"content-length: 2\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n{}",
    _POST + b"content-length: 101\r\norigin: null\r\n\r\n" + b" " * 101,
    _POST + b"transfer-encoding: chunked\r\n\r\n2;a\r\n{}\r\n0\r\na: b\r\n\r\n",
    _POST + b"a: b\r\n\tc\r\nd:\r\n\r\n",
    b"GET /live HTTP/1.1\r\nhost: x\r\n\r\n",
]

SEEDS = {
    "request_heads": _REQUESTS,
    "connections": [size + one + _REQUESTS[0] for one in _REQUESTS for size in (b"\2", b"\xff")],
    "events": [
        b"\x40" + b"\n\n".join(_EVENTS[at : at + 3]) + b"\n\n" for at in range(0, len(_EVENTS), 3)
    ],
    "token_ids": [
        b'{"choices":[{"text":"a","token_ids":[1],"x":{"token_ids":null}}],"y":[]}',
        *(event.removeprefix(b"data: ") for event in _EVENTS if b'"choices"' in event),
    ],
    "link_records": [records.encode([record]) for record in _RECORDS],
    "registrations": [encode(_HEARTBEAT), encode(Heartbeat(Role.RANK, Address("a", 1)))],
}
