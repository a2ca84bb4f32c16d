"""Where in its state directory a front door keeps each of its files. No I/O."""

from pathlib import Path

# Two front doors can have one port only if one of them has another address than these. So a change
# from the default --host to a wildcard does not make it another front door.
_USUAL_HOSTS = ("127.0.0.1", "localhost", "0.0.0.0", "::")


def state_path(directory: Path, host: str, port: int, ending: str) -> Path:
    where = str(port) if host in _USUAL_HOSTS else f"{port}-{host}"
    return directory / f"pd-proxy-{where}{ending}"
