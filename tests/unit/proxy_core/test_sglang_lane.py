"""Which of SGLang's events take the lane."""

import pytest

from proxy_core.api import CHAT
from proxy_core.sglang.readers import READERS as SGLANG
from proxy_core.vllm.readers import READERS as VLLM

USAGE = b'"usage":{"prompt_tokens":27,"prompt_tokens_details":{"cached_tokens":1}}'
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"a"}}],%b}\n\n' % USAGE


@pytest.mark.parametrize("takes_notes", [False, True])
def test_a_token_with_a_count_of_cached_tokens_is_ordinary_only_where_that_is_true(takes_notes):
    sglang, vllm = (readers[CHAT].sift_for(takes_notes, True) for readers in (SGLANG, VLLM))
    assert TOKEN in sglang(TOKEN)[0]
    assert vllm(TOKEN) is None
    assert sglang(b'data: {"choices":[],%b}\n\n' % USAGE) is None
