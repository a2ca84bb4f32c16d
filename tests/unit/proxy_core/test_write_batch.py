from unittest.mock import Mock

import pytest

from proxy_core.relay.write_batch import WriteBatch
from tests.support.waiting import until


@pytest.mark.parametrize("failure", [RuntimeError("closed"), AttributeError("a bug")])
async def test_one_failed_write_costs_no_other_client_a_byte(failure):
    batch, sent = WriteBatch(), []
    batch.add_all([sent.append, Mock(side_effect=failure), sent.append], [b"a", b"x", b"b"])
    await until(lambda: sent)
    batch.add_all([sent.append], [b"c"])
    await until(lambda: len(sent) == 3)
    assert sent == [b"a", b"b", b"c"]
