import math

import pytest

from proxy_core.api import CHAT, COMPLETIONS, RESPONSES
from proxy_core.http.body import RequestBody


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        (COMPLETIONS, b"{}", 16),
        (COMPLETIONS, b'{"max_tokens": null}', 16),
        (COMPLETIONS, b'{"max_tokens": 7}', 7),
        (COMPLETIONS, b'{"max_tokens": "7"}', 7),
        (COMPLETIONS, b'{"max_tokens": 7.0}', 7),
        (COMPLETIONS, b'{"max_tokens": "many"}', math.inf),
        (COMPLETIONS, b'{"max_tokens": -1}', math.inf),
        (COMPLETIONS, b'{"max_tokens": 1%b}' % (b"0" * 400), math.inf),
        (CHAT, b"{}", math.inf),
        (CHAT, b'{"max_tokens": 7, "max_completion_tokens": 3}', 3),
        (CHAT, b'{"max_tokens": 7, "max_completion_tokens": null}', 7),
        (RESPONSES, b'{"max_tokens": 7, "max_output_tokens": 3}', 3),
    ],
)
def test_the_limit_is_read_as_vllm_reads_it(route, body, limit):
    assert route.token_limit(RequestBody(body)) == limit
