"""No longer used."""

from pathlib import Path


class RosterStore:
    def __init__(self, directory: Path, http_port: int) -> None:
        pass
