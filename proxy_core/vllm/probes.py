"""The routes on which vLLM tells how it is doing, and what their answers mean."""

import re
import secrets
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

HEALTH = "/health"  # passes even while the engine is asleep or paused
METRICS = "/metrics"
MODELS = "/v1/models"
VERSION = "/version"
# These exist only with a profiler configured.
START_PROFILE, STOP_PROFILE = "/start_profile", "/stop_profile"
# These exist only with VLLM_SERVER_DEV_MODE=1.
PAUSE, RESUME, IS_PAUSED = "/pause", "/resume", "/is_paused"
RESET_PREFIX_CACHE = "/reset_prefix_cache"

# The id of every request that a proxy sends by itself, to learn about an engine, begins so.
PROBE_ID = "lockstep-probe-"

UNKNOWN_VERSION = "unknown"
# A build from source may call itself 0.1.dev, however new it is.
_RELEASE = re.compile(r"0\.(9|\d\d)\.\d")


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


class _Version(msgspec.Struct):
    version: str


class _Paused(msgspec.Struct):
    is_paused: bool


def read_models(body: bytes) -> list[dict[str, Any]] | None:
    listing = _decode(body, _ModelList)
    return listing.data if listing else None


def read_version(body: bytes) -> str:
    answer = _decode(body, _Version)
    return answer.version[:100] if answer and answer.version != UNKNOWN_VERSION else ""


def oldest(versions: Iterable[str]) -> str:
    return min(versions, key=_numbers_in, default=UNKNOWN_VERSION)


def _numbers_in(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def read_is_paused(body: bytes) -> bool | None:
    """Return None if the engine has no such route."""
    answer = _decode(body, _Paused)
    return answer.is_paused if answer else None


def is_older_than(version: str, minor: int) -> bool:
    """Say whether the version is known to be a release before 0.`minor`."""
    release = _RELEASE.match(version)
    return release is not None and int(release[1]) < minor


def may_have(version: str, since: float) -> bool:
    """Say whether an engine may have what vLLM has had since 0.`since`. It may not be vLLM."""
    numbers = _numbers_in(version)
    return len(numbers) < 2 or (numbers[0], numbers[1]) >= (0, since)


def new_probe_id() -> str:
    return PROBE_ID + secrets.token_hex(16)


def _decode(body: bytes, shape: type[T]) -> T | None:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError):
        return None
