"""A certificate that can be sent to a worker, by when its files may have changed."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from proxy_core.errors import describe
from proxy_core.server.certificate import Certificate


class PortableCertificate(Certificate):
    """It is pickled as the text that its files had."""

    def __init__(self, certfile: str, keyfile: str | None) -> None:
        """Raises ValueError with the reason."""
        super().__init__(certfile, keyfile)
        try:
            self._texts = Path(certfile).read_bytes(), Path(keyfile or certfile).read_bytes()
            _from_texts(*self._texts)  # the files may have been half written just now
        except OSError as error:
            raise ValueError(f"cannot copy the certificate {certfile}: {describe(error)}") from None

    def __reduce__(self) -> tuple[object, ...]:
        return _from_texts, self._texts


def _from_texts(chain: bytes, key: bytes) -> Certificate:
    with _as_file(chain) as certfile, _as_file(key) as keyfile:
        return Certificate(certfile, keyfile)


@contextlib.contextmanager
def _as_file(text: bytes) -> Iterator[str]:
    """The ssl module reads only files. This one has no name, and on Linux is on no disk."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("pem"), "w+b") if in_memory else tempfile.TemporaryFile() as file:
        file.write(text)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
