"""Patterns for model names. `*` and `?` are the wildcards, and all else is literal."""

import fnmatch
import re


def is_glob(text: str) -> bool:
    return "*" in text or "?" in text


class Glob:
    """Matches whole names, with regard to case."""

    def __init__(self, text: str) -> None:
        self._match = re.compile(fnmatch.translate(text.replace("[", "[[]"))).match

    def matches(self, name: str) -> bool:
        """The empty name is that of a request which names no model, so not even `*` matches it."""
        return bool(name and self._match(name))
