import json

import pytest

from pd_proxy.splitting.parts import split
from proxy_core.api import COMPLETIONS
from proxy_core.errors import ProxyError
from proxy_core.http.body import RequestBody


def test_as_many_prompts_as_the_limit_are_split_and_no_more():
    def parts(count):
        body = RequestBody.parse(json.dumps({"prompt": [[n] for n in range(count)]}).encode())
        return split(COMPLETIONS, body, COMPLETIONS.sequences(body))

    assert [json.loads(part.body.data)["prompt"] for part in parts(1024)] == [
        [n] for n in range(1024)
    ]
    with pytest.raises(ProxyError, match="over the limit of 1024"):
        parts(1025)


def test_no_run_of_white_space_hides_a_list_of_prompts():
    body = RequestBody.parse(b'{"prompt":[%b"a","b"]}' % (b" \n" * 10_000))
    assert COMPLETIONS.sequences(body).prompts == 2
