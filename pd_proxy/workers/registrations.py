"""The supervisor's record of the members that send heartbeats, and the way back to each. No I/O."""

from dataclasses import dataclass, field

from pd_proxy.discovery.membership import MOST_ENDPOINTS
from pd_proxy.workers.messages import Registration
from registry.address import Address
from registry.expiry import ExpiryTable
from registry.hosts import Trust
from registry.listener import Answer
from registry.messages import Goodbye, Heartbeat, Role

# A message without the key must not take the place of one that had it.
_Sender = tuple[Address, Role, bool]


@dataclass(slots=True)
class _Latest:
    registration: Registration
    answer: Answer
    answered: set[bytes] = field(default_factory=set)


class Registrations:
    """Keeps each sender's latest heartbeat for a new worker, for as long as that is valid."""

    def __init__(self, lease: float) -> None:
        self._expiries = ExpiryTable[_Sender](lease)
        self._latest: dict[_Sender, _Latest] = {}  # the oldest first
        self._by_number: dict[int, _Latest] = {}
        self._count = 0

    def add(
        self, message: Heartbeat | Goodbye, answer: Answer, trust: Trust, now: float
    ) -> Registration:
        self._expire(now)
        self._count += 1
        registration = Registration(self._count, message, trust)
        sender = message.http_address, message.role, trust is Trust.KEYED
        last = self._latest.get(sender)
        if isinstance(message, Goodbye):
            if last and last.registration.message.incarnation == message.incarnation:
                self._forget(sender)
        elif last or len(self._latest) < len(Role) * MOST_ENDPOINTS:
            self._forget(sender)
            self._latest[sender] = self._by_number[self._count] = _Latest(registration, answer)
            self._expiries.renew(sender, now)
        return registration

    def current(self, now: float) -> list[Registration]:
        self._expire(now)
        return [one.registration for one in self._latest.values()]

    def answer(self, number: int, data: bytes) -> None:
        """All workers answer a heartbeat alike, and the sender needs to hear that only once.

        An answer to an earlier heartbeat is dropped, since a worker that lags may be out of date.
        What is still due is said again in answer to the latest.
        """
        if (last := self._by_number.get(number)) and data not in last.answered:
            last.answered.add(data)
            last.answer(data)

    def _expire(self, now: float) -> None:
        if self._expiries.next_expiry(now) <= now:
            for sender in self._expiries.expire(now):
                self._forget(sender)

    def _forget(self, sender: _Sender) -> None:
        self._expiries.release(sender)
        if last := self._latest.pop(sender, None):
            del self._by_number[last.registration.number]
