"""Comparing the versions that vLLM engines report."""

import re

# A build from source may call itself 0.1.dev, however new it is.
_RELEASE = re.compile(r"0\.(9|\d\d)\.\d")


def is_older_than(version: str, minor: int) -> bool:
    """Say whether the version is known to be a release before 0.`minor`."""
    release = _RELEASE.match(version)
    return release is not None and int(release[1]) < minor


def is_at_least(version: str, minor: int) -> bool:
    """Say whether it is known to be 0.`minor` or later."""
    release = _RELEASE.match(version)
    return release is not None and int(release[1]) >= minor
