"""Receiving a request's body. Quart would buffer every byte, even if no route reads the body."""

from typing import cast

from quart import Request
from quart.wrappers.request import Body

from proxy_core.errors import ProxyError

# A route that wants the body always starts to read it before this many bytes have arrived.
_MOST_UNASKED = 2**20


class Upload(Body):
    """A request body that is discarded if it grows large before a route asks for it."""

    _is_wanted = _is_dropped = False
    _unasked = 0

    @staticmethod
    def of(request: Request) -> "Upload":
        return cast(Upload, request.body)

    @property
    def is_complete(self) -> bool:
        return self._complete.is_set()

    def keep(self) -> None:
        """Keep the whole body. The caller must read all of it, and enforce its own size limit."""
        if self._is_dropped:
            raise ProxyError(500, "the proxy dropped the request body before it was read")
        self._is_wanted = True

    def drop(self) -> None:
        """Discard the body and all further bytes. Iteration still ends when the upload does."""
        self._is_dropped = True
        self.clear()

    def append(self, data: bytes) -> None:
        if not self._is_wanted:
            self._unasked += len(data)
            if self._unasked > _MOST_UNASKED:
                self.drop()
        if not self._is_dropped:
            super().append(data)


class UploadRequest(Request):
    """A Quart request whose body is an `Upload`."""

    body_class = Upload
