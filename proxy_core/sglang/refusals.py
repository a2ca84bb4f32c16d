"""The words with which SGLang refuses a request."""

import re

from proxy_core.family.refusals import RefusalReader

_KINDS = {
    "prompt_too_long": (
        r"Requested token count exceeds the model's maximum context length",
        r"Input length \(\d+ tokens\) exceeds ",
        r"The input \(\d+ tokens\) is longer than ",
    ),
    "invalid_field": (r"\d+ validation errors?\b",),
    "unsupported_route": (r"This model does not appear to be an embedding model",),
}
_NO_SUCH_RANK = r"routed_dp_rank=\d+ out of range \[0, (\d{1,5})\)"
# A validation error ends with a path on the engine's host, and may quote the whole body.
_PLACE = re.compile(rb'(?:\\n)+  File \\"[^"]{0,4096}", line \d+, in \w+')
_HAND_OFF = re.compile(rb"(?:, )?'bootstrap_\w{1,8}': (?:'[^']{0,300}'|\d+)")


class _Refusals(RefusalReader):
    def without_secrets(self, body: bytes) -> bytes:
        return _HAND_OFF.sub(b"", _PLACE.sub(b"", body))


REFUSALS = _Refusals(_KINDS, _NO_SUCH_RANK)
