"""The part of an engine family that says how to learn about an engine, and how to give it orders.

Nothing here does I/O by itself. A question is given the function that sends its requests.
"""

import re
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Protocol

from proxy_core.api.route import Route
from proxy_core.family.gauges import Metrics
from proxy_core.family.requests import Json
from proxy_core.family.traits import Traits
from proxy_core.http.messages import Reply

# The id of every request that a proxy sends by itself, to learn about an engine, begins so.
PROBE_ID = "lockstep-probe-"
UNKNOWN_VERSION = "unknown"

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

    OWNER: str  # its engines' `owned_by` in /v1/models
    HEALTH_PATH: str
    TRAITS_PATH: str
    ARE_TRAITS_DEAR: bool  # then they are read only when the engine may have changed
    METRICS_PATH: str
    # Without this route, a 503 on HEALTH_PATH may mean that the engine is paused.
    IS_PAUSED_PATH: str | None
    COUNTS_RANKS: bool  # whether its metrics show the ranks that we can address, without `dp=N`
    CAN_PAUSE_WHEN_IDLE: bool  # whether its own pause can wait for the open requests
    REPLACES_ADAPTERS: bool  # whether it knows `load_inplace`
    TOKENIZER_INFO: tuple[str, str]  # its path, or "" if there is none, and why it may be missing
    # For each order's path at a proxy: its path at an engine, and why that might answer 404.
    CONTROLS: dict[str, tuple[str, str]]
    CURES: dict[Ability, str]  # what an operator can do about an engine that lacks it
    NEEDED_FOR_HAND_OFF: str  # what an operator is to check if one fails
    CURE_FOR_VERSION: str  # and about one that fails `can_translate`

    def read_traits(self, body: bytes) -> Traits: ...

    def read_metrics(self, page: bytes) -> Metrics: ...

    def calls_for(self, order: str, query: str, traits: Traits) -> list[tuple[str, bytes | None]]:
        """Return the target and the body of each call that an order without a body takes."""

    def asking_for_text(self, ids: list[int]) -> Json:
        """Return the fields with which /detokenize gives the text of all these ids."""

    def read_text(self, detokenized: bytes) -> str | None: ...

    def read_is_paused(self, body: bytes) -> bool | None:
        """Return None if the engine has no such route."""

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

    async def has(self, ask: Ask, ability: Ability) -> bool:
        """Ask about DERENDER, RENDER, IDS_IN_REPLY or TOOLS."""
