"""The part of an engine family that says how to learn about an engine, and how to give it orders.

Nothing here does I/O by itself. A question is given the function that sends its requests.
"""

import re
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, Protocol

from proxy_core.api.route import Route
from proxy_core.family.gauges import Metrics
from proxy_core.http.messages import Reply

# The id of every request that a proxy sends by itself, to learn about an engine, begins so.
PROBE_ID = "lockstep-probe-"
UNKNOWN_VERSION = "unknown"
# What a pause does to open requests.
ABORT, WAIT, KEEP = "abort", "wait", "keep"

# Sends one rank a request with these fields. Raises ProxyError if the rank cannot answer now.
Ask = Callable[[Route, Mapping[str, object]], Awaitable[Reply]]


def new_probe_id() -> str:
    return PROBE_ID + secrets.token_hex(16)


def numbers_in(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def oldest_version(versions: Iterable[str]) -> str:
    return min(versions, key=numbers_in, default=UNKNOWN_VERSION)


class Ability(Enum):
    """What an engine may lack, because of its version or its flags."""

    CHAT_IDS = auto()
    DERENDER = auto()
    RENDER = auto()  # it has a route that only turns a request into token ids
    IDS_IN_REPLY = auto()  # where it has none, a whole reply can bring them
    TOOLS = auto()  # a chat may have tools
    CACHED_TOKENS = auto()
    METRICS = auto()
    PULLED_TOKENS = auto()
    PAUSE = auto()


class Probes(Protocol):
    """A version is "" until an engine has told it. A DP proxy has the paths of http/paths.py."""

    HEALTH_PATH: str
    MODELS_PATH: str
    VERSION_PATH: str
    METRICS_PATH: str
    IS_PAUSED_PATH: str
    TOKENIZER_INFO: tuple[str, str]  # its path, or "" if there is none, and why it may be missing
    # For each order's path at a proxy: its path at an engine, and why that might answer 404.
    CONTROLS: dict[str, tuple[str, str]]
    CURES: dict[Ability, str]  # what an operator can do about an engine that lacks it
    CURE_FOR_VERSION: str  # and about one that fails `can_translate`

    def read_models(self, body: bytes) -> list[dict[str, Any]] | None: ...

    def read_version(self, body: bytes) -> str: ...

    def read_metrics(self, page: bytes) -> Metrics: ...

    def read_is_paused(self, body: bytes) -> bool | None:
        """Return None if the engine has no such route."""

    # The query of an operator's /pause.

    def pause_mode(self, query: str) -> str:
        """Return ABORT, WAIT or KEEP. Raises a 400 for a query that engines would refuse."""

    def pause_query(self, query: str) -> str:
        """Return the query for the engines."""

    # What goes by the version.

    def ignores_rank_header(self, version: str, route: Route) -> bool: ...

    def head_shows_receipt(self, version: str, counts_tokens: bool) -> bool:
        """Say whether a streamed request has reached the scheduler only once its head has come.

        `counts_tokens` is whether the engine's metrics count the tokens that it generates.
        """

    def may_take_chat_ids(self, version: str) -> bool: ...

    def can_translate(self, version: str) -> bool:
        """Say whether the family's translators write the events of this version."""

    def lowers_limit(self, version: str) -> bool:
        """Say whether it shortens a reply that would not fit after its prompt, and refuses none."""

    def may_keep_salt(self, version: str, route: Route) -> bool: ...

    def may_lack_salt(self, route: Route) -> bool:
        """Say whether engines that are in use for hand-offs may ignore a salt on the route."""

    def cure_for_salt(self, route: Route) -> str: ...

    # Questions. None means that the engine's answer shows nothing.

    async def takes_chat_ids(self, ask: Ask) -> bool | None: ...

    async def keeps_salt(self, ask: Ask, route: Route) -> bool | None: ...

    async def has(self, ask: Ask, ability: Ability) -> bool:
        """Ask about DERENDER, RENDER, IDS_IN_REPLY or TOOLS."""

    async def counts_cached_tokens(self, ask: Ask) -> bool: ...

    async def render_sample(self, ask: Ask) -> list[int]:
        """Return the prompt that the engine makes of one fixed chat, or [] if it does not say."""
