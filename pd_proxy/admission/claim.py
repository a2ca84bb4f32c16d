"""A request's standing in the queues and at the gate. No I/O."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

from proxy_core.errors import ProxyError
from proxy_core.exchange.client_keys import DEFAULT_TENANT


class Priority(IntEnum):
    """A lower number goes first, as in vLLM, whose default is 0."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class Output(Protocol):
    """A reply that an engine is making."""

    tokens: int  # so far


class Account(Protocol):
    """Where a request's work is counted."""

    def settle(self, claim: "Claim", uncached_tokens: int, output_tokens: int) -> None: ...


class Wait(NamedTuple):
    """What can be done to a request while it waits in a queue, or at the gate."""

    turn_away: Callable[[ProxyError], None]
    turn_away_if_late: Callable[[], None] | None = None


@dataclass(eq=False, slots=True)
class Claim:
    """One request's standing in the queues, over all its attempts and parts."""

    tenant: str = DEFAULT_TENANT
    priority: int = Priority.NORMAL
    weight: float = 1.0
    since: float = field(kw_only=True)  # from when its wait counts
    timeout: float | None = field(default=None, kw_only=True)  # in place of the queue's
    # With several workers: raises if it has lost its place under its tenant's limit.
    confirm: Callable[[], Awaitable[None]] | None = field(default=None, kw_only=True)
    times_displaced: int = 0  # from its decode slot, while it waited for a prefiller
    parts: int = 0  # if it is split
    # Its client could not be given a status to retry, or would lose work. So it is never refused.
    is_committed: bool = False
    _is_refused: bool = False
    _waits: dict[object, Wait] = field(default_factory=dict)
    _accounts: tuple[Account, ...] = ()
    _outputs: tuple[Output, ...] = ()
    _earlier_output: int = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    @property
    def output_tokens(self) -> int:
        return self._earlier_output + sum([one.tokens for one in self._outputs])

    def begin_wait(self, key: object, wait: Wait) -> None:
        self._waits[key] = wait

    def end_wait(self, key: object) -> None:
        self._waits.pop(key, None)

    def wait_anew(self, now: float) -> None:
        self.since = now

    def commit(self) -> None:
        self.is_committed = True

    def try_to_commit(self) -> bool:
        """Call this before sending a head with no output. If it returns False, do not send it."""
        for wait in [] if self.is_committed else list(self._waits.values()):
            if wait.turn_away_if_late:
                wait.turn_away_if_late()
        self.is_committed |= not self._is_refused
        return self.is_committed

    def turn_away(self, error: ProxyError) -> None:
        """End its wait with this error, which must be no refusal if it is committed."""
        for wait in list(self._waits.values()):
            wait.turn_away(error)

    def note_refused(self, is_refused: bool = True) -> None:
        """A refusal takes a few turns of the loop to reach the client. No head may overtake it."""
        self._is_refused = is_refused

    def note_split(self, parts: int) -> None:
        self.parts = parts

    def note_displaced(self) -> None:
        self.times_displaced += 1

    def note_part_begun(self) -> None:
        """To refuse another part would waste this one's work, unless that has just happened."""
        self.is_committed |= not self._is_refused

    def follow(self, output: Output) -> None:
        self._outputs += (output,)

    def stop_following(self, output: Output, is_kept: bool) -> None:
        """`is_kept` says whether the client gets those tokens, so that they are not made again."""
        self._outputs = tuple([one for one in self._outputs if one is not output])
        self._earlier_output += output.tokens if is_kept else 0

    def charge_to(self, account: Account) -> None:
        if account not in self._accounts:
            self._accounts += (account,)

    def settle(self, uncached_tokens: int = 0, output_tokens: int = 0) -> None:
        """Call this at the end of every request, or its tenant stays charged with an estimate."""
        accounts, self._accounts = self._accounts, ()
        for account in accounts:
            account.settle(self, uncached_tokens, output_tokens)
