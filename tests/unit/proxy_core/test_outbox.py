from http import HTTPStatus

import msgpack
from hypothesis import given
from hypothesis import strategies as st

from proxy_core.link import records
from proxy_core.link.outbox import Outbox
from tests.support.waiting import until


def test_version_1_on_the_wire():
    batch = [
        (records.Hello("i"), [0, "i"]),
        (records.Ping(), [1]),
        (records.Open(7, b"/", [(b"a", b"b")], 2), [2, 7, b"/", [[b"a", b"b"]], 2]),
        (records.Head(7, 200, []), [3, 7, 200, []]),
        (records.Data(7, b"x"), [4, 7, b"x"]),
        (records.Ask(7, 9), [6, 7, 9]),
        (records.Credit(7, 9), [7, 7, 9]),
        (records.End(7), [8, 7]),
        (records.Fail(7, HTTPStatus(502), "why", "died"), [9, 7, 502, "why", "died"]),
        (records.Abort(7), [10, 7]),
        (records.Tokens([7, 8], [b"x", b""], [b"", b"n"]), [12, [7, 8], [b"x", b""], [b"", b"n"]]),
    ]
    ours, plain = map(list, zip(*batch, strict=True))
    assert msgpack.unpackb(records.encode(ours)) == [1, plain]
    assert records.decode([msgpack.packb([1, plain])]) == ours
    [without_cause] = records.decode([msgpack.packb([1, [[9, 7, 502, "why"]]])])
    assert without_cause == records.Fail(7, HTTPStatus(502), "why", "")
    assert records.decode([msgpack.packb([1, [[8, 7, "a later field"]]])]) == [records.End(7)]


FIELDS = st.lists(st.integers(-1, 12) | st.binary(max_size=2) | st.just([]) | st.none(), max_size=5)


@given(st.binary() | st.lists(FIELDS, max_size=3).map(lambda batch: msgpack.packb([1, batch])))
def test_any_bytes_are_records_or_a_value_error(data):
    try:
        batch = records.decode([data])
    except ValueError:
        return
    assert records.decode([records.encode(batch)]) == batch


async def test_a_steps_tokens_travel_together_and_in_order():
    sent = []
    outbox = Outbox(lambda message: sent.append(records.decode([message])))
    tokens = [records.Data(number, b"token") for number in range(16)]
    for token in tokens:
        outbox.add_tokens(token)
    assert await until(lambda: sent) == [tokens]
    outbox.add_tokens(tokens[0])
    outbox.add(records.End(0))
    await until(lambda: len(sent) == 2)
    assert sent[1] == [tokens[0], records.End(0)]
