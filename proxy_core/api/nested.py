"""What the routes have in common that keep their limits, `n` and seed in `sampling_params`."""

import re
from collections.abc import Collection, Mapping

import msgspec

from proxy_core.api.choices import ChoicesRoute
from proxy_core.api.route import Sequences
from proxy_core.errors import ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.fields import read_fields

SAMPLING = "sampling_params"
_OBJECT = re.compile(rb"\{")


def inner(body: RequestBody, name: str) -> RequestBody:
    """Return the object in a field as a body of its own, which is empty if there is none.

    Raises a 400 if it is over the limits of a body.
    """
    return body.read(name, _as_body)


def with_inner(body: RequestBody, name: str, value: RequestBody) -> RequestBody:
    return body.changed({name: msgspec.Raw(value.data)})


class NestedRoute(ChoicesRoute):
    """Reads and changes `sampling_params` wherever other routes do that to the body itself."""

    def refuse_unsupported(self, body: RequestBody) -> None:
        # A prefill leg would have an object in its place, so only the decoder would refuse it.
        if not _OBJECT.match(body.raw(SAMPLING)):
            raise ProxyError(400, f"{SAMPLING} must be a JSON object", SAMPLING)

    def sampling(self, body: RequestBody) -> RequestBody:
        return inner(body, SAMPLING)

    def with_sampling(
        self, body: RequestBody, put: Mapping[str, object], drop: Collection[str] = ()
    ) -> RequestBody:
        return with_inner(body, SAMPLING, self.sampling(body).changed(put, drop))

    def sequences(self, body: RequestBody) -> Sequences:
        return super().sequences(self.sampling(body))

    def stated_limit(self, body: RequestBody) -> tuple[str, int] | None:
        return super().stated_limit(self.sampling(body))


def _as_body(value: msgspec.Raw) -> RequestBody:
    return RequestBody(b"", read_fields(value, forwarded=False) if _OBJECT.match(value) else {})
