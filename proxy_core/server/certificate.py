"""The certificate with which a proxy serves HTTPS."""

import logging
import ssl

from hypercorn.config import Config

from proxy_core.errors import StartupError, describe

log = logging.getLogger(__name__)


class Certificate:
    """Each new connection takes the current `context`, and open ones keep theirs."""

    def __init__(self, certfile: str, keyfile: str | None) -> None:
        """Read the files. Raises ValueError with the reason."""
        self._files = certfile, keyfile
        config = Config()
        config.certfile, config.keyfile, config.keyfile_password = certfile, keyfile or certfile, ""
        try:
            self.context: ssl.SSLContext | None = config.create_ssl_context()
        except OSError as error:
            files = f"the certificate {certfile} with the key {config.keyfile}"
            raise ValueError(f"cannot load {files}: {describe(error)}") from None

    def renew(self, new: "Certificate") -> None:
        self._files, self.context = new._files, new.context

    def reload(self) -> str:
        """Read the same files again. Return why nothing has changed, if so."""
        try:
            self.renew(Certificate(*self._files))
        except ValueError as error:
            log.warning("not reloaded, and nothing has changed: %s", error)
            return str(error)
        log.info("reloaded the certificate %s", self._files[0])
        return ""


def first_certificate(certfile: str | None, keyfile: str | None) -> Certificate | None:
    if not certfile:
        if keyfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        return None
    try:
        return Certificate(certfile, keyfile)
    except ValueError as error:
        raise StartupError(str(error)) from None
