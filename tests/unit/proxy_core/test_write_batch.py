from unittest.mock import Mock

import pytest

from proxy_core.relay.write_batch import BatchedWriter, WriteBatch
from tests.support.waiting import until


@pytest.mark.parametrize("failure", [RuntimeError("closed"), AttributeError("a bug")])
async def test_one_failed_write_costs_no_other_client_a_byte(failure):
    batch, sent = WriteBatch(), []
    healthy = BatchedWriter(batch, Mock(write=sent.append)).write_as_chunk
    broken = BatchedWriter(batch, Mock(write=Mock(side_effect=failure))).write_as_chunk
    for write, data in ((healthy, b"a"), (broken, b"x"), (healthy, b"b")):
        write(data)
    await until(lambda: sent)
    healthy(b"c")
    await until(lambda: len(sent) == 3)
    assert sent == [b"1\r\na\r\n", b"1\r\nb\r\n", b"1\r\nc\r\n"]
