"""The admin key that a proxy makes for itself. All proxies with one state directory share it."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Collection
from pathlib import Path

from proxy_core.config.keys import read_key_file
from proxy_core.errors import describe

log = logging.getLogger(__name__)

FILE_NAME = "admin-key"


def read(path: Path) -> str:
    """Raises ValueError with the reason."""
    if len(keys := read_key_file(path)) != 1:
        raise ValueError(f"{path} must hold one key; delete it to have a new one made")
    return keys[0]


def read_or_make(path: Path, other_keys: Collection[str]) -> str:
    """Return "" if there can be no key. Clients are then still served, but no operator is."""
    try:
        if not path.exists():
            _make(path)
        if (key := read(path)) not in other_keys:
            return key
        why = f"{path} holds a key that also has another use"
    except OSError as error:
        why = f"cannot make {path}: {describe(error)}"
    except ValueError as error:
        why = str(error)
    log.warning("the admin routes are closed to all: %s. Give --admin-key or --state-dir", why)
    return ""


def _make(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A temporary file has mode 0600. A link appears whole, and fails if another proxy was first.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{FILE_NAME}-") as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
            log.info("made an admin key, in %s", path)
