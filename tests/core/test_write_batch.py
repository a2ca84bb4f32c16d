from unittest.mock import Mock

import pytest

from proxy_core.serving.write_batch import WriteBatch
from tests.support.waiting import until


@pytest.mark.parametrize("failure", [RuntimeError("closed"), AttributeError("a bug")])
async def test_one_failed_write_costs_no_other_client_a_byte(failure):
    batch, sent = WriteBatch(), []
    healthy = batch.writer(Mock(write=sent.append), as_chunk=True)
    broken = batch.writer(Mock(write=Mock(side_effect=failure)), as_chunk=True)
    for write, data in ((healthy, b"a"), (broken, b"x"), (healthy, b"b")):
        write(data)
    await until(lambda: sent)
    healthy(b"c")
    await until(lambda: len(sent) == 3)
    assert sent == [b"1\r\na\r\n", b"1\r\nb\r\n", b"1\r\nc\r\n"]
