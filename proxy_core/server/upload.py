"""A request's body on its way in. Quart's own keeps every byte, whether or not a route reads it."""

from typing import cast

from quart import Request
from quart.wrappers.request import Body

from proxy_core.errors import ProxyError

# More than can arrive before a route that wants the body has begun to read it.
_MOST_UNASKED = 2**20


class Upload(Body):
    _is_wanted = _is_dropped = False
    _unasked = 0

    @staticmethod
    def of(request: Request) -> "Upload":
        return cast(Upload, request.body)

    def keep(self) -> None:
        """The caller is about to read all of it, and to count what it reads."""
        if self._is_dropped:
            raise ProxyError(500, "the proxy dropped the request body before it was read")
        self._is_wanted = True

    def drop(self) -> None:
        """Iterating still ends when the upload does."""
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
    body_class = Upload
