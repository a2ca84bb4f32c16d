"""Fetching the configuration of a model's tokenizer from one of its engines."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

import msgspec

from proxy_core.endpoints.asking import Asker
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.http import paths
from proxy_core.http.decoding import decode_or_none

_MOST_ASKED = 4
_INFO = msgspec.json.Decoder(dict[str, Any])
# An engine repeats the arguments with which it loaded the tokenizer. These concern its own host.
_PRIVATE = frozenset(["name_or_path", "token", "use_auth_token", "proxies"])
_PRIVATE_ENDINGS = "_file", "_dir", "_path"


async def fetch(endpoints: Sequence[Endpoint], asker: Asker, model: str) -> dict[str, Any]:
    """Ask the first few in turn. Raises ProxyError, whose message names none of them."""
    error = ProxyError(503, f"no engine has answered on {paths.TOKENIZER_INFO}")
    for endpoint in endpoints[:_MOST_ASKED]:
        path, why_missing = endpoint.family.probes.TOKENIZER_INFO
        if path and endpoint.is_node:
            path = f"{paths.TOKENIZER_INFO}?{urlencode({'model': model})}"
        try:
            answer = await asker.get(endpoint.address, path) if path else None
        except OSError:
            continue
        if not answer or answer.status == 404:
            error = ProxyError(404, f"the engines have no {paths.TOKENIZER_INFO}; {why_missing}")
        elif answer.status == 200 and (info := decode_or_none(_INFO, answer.body)):
            return {key: value for key, value in info.items() if not _is_private(key)}
    raise error


def _is_private(key: str) -> bool:
    return key in _PRIVATE or key.endswith(_PRIVATE_ENDINGS)
