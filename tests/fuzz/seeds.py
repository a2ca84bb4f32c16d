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

SEEDS = {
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
