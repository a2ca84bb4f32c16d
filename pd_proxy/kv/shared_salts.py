"""The decoders' secrets that all workers use. No I/O.

decoder_secrets.py says why there are secrets, and promises.py for how long a shared one is sound.

1. A decoder's secret follows from the service's origin, and from how often that decoder's has been
   retired. Both only rise, so a secret never comes back.
2. We take an origin only from a worker that has heard us. What the store has kept, or what is
   replayed, says nothing of what has happened since.
3. A worker that ends with unread KV, or is lost, may have poisoned any decoder. We then begin a new
   origin. A silence alone retires nothing, so the secrets outlast an outage of the store.
4. Requests that are open under a retired secret go on for as long as it was then known to be sound.
"""

import math
from collections import deque
from collections.abc import Callable
from weakref import WeakValueDictionary

from msgspec import Struct, structs

from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import Touch
from pd_proxy.doors.view import View
from pd_proxy.kv.cache_salts import MOST_DECODERS, Salt
from pd_proxy.kv.decoder_secrets import Secret
from pd_proxy.kv.origin import NO_ORIGIN, Origin
from pd_proxy.kv.promises import SHORTEST_LEASE, Promise, Promises

_LONGEST_HORIZON = 15.0
_PROMISES_PER_HORIZON = 10
_MOST_RETIRED, _MOST_SPOILT = 256, 16


class Said(Struct, frozen=True, omit_defaults=True):
    promise: Promise
    origin: Origin = NO_ORIGIN
    retired: dict[str, int] = {}
    spoilt: tuple[str, ...] = ()
    has_unread: bool = False


class _SharedSalt(Salt):
    def __init__(self, salts: "SharedSalts", decoder: str, name: str, key: bytes) -> None:
        super().__init__(Secret(key))
        self.decoder, self.name, self._salts = decoder, name, salts
        self._promised_until: float | None = None  # once it is retired

    @property
    def margin(self) -> float:
        return self._salts.margin

    def is_sound(self, now: float) -> bool:
        if (until := self._promised_until) is None:
            until = self._salts.promises.until(self.decoder)
        return now < until and super().is_sound(now)

    def retire(self) -> None:
        if not self.secret.is_retired:
            self._salts.retire(self.decoder)

    def spoil(self) -> None:
        self.retire()
        if not self.is_spoilt:
            self.secret.spoil()
            self._salts.note_spoilt(self.name)

    def note_retired(self) -> None:
        self._promised_until = self._salts.promises.until(self.decoder)
        self.secret.retire()


class SharedSalts(Part[Said]):
    """Merges what the workers say of the secrets, and gives out the salts that may be used."""

    name, schema = "decoder_secrets", Said

    def __init__(
        self, view: View, key: bytes, shortest_lease: Callable[[], float], hurry: Callable[[], None]
    ) -> None:
        self.promises = Promises(view.me.id)
        # What must be left of a lease that is offered, so that we keep our promises.
        self.margin = SHORTEST_LEASE
        self._view, self._key, self._shortest_lease, self._hurry = view, key, shortest_lease, hurry
        self._origin = self._greatest = NO_ORIGIN
        self._retired: dict[str, int] = {}
        self._spoilt: deque[str] = deque(maxlen=_MOST_SPOILT)
        self._current: dict[str, _SharedSalt] = {}
        self._in_use: WeakValueDictionary[str, _SharedSalt] = WeakValueDictionary()
        self._others: dict[str, Said] = {}
        self._said = Said(self.promises.make(0, {}, -math.inf))
        self._promised_until = self._due_at = -math.inf

    def of(self, decoder: str, now: float) -> Salt | None:
        """Return None if this worker has to use a secret of its own for now."""
        if (salt := self._current.get(decoder)) and salt.has_expired_kv(now):
            salt.retire()
        if len(self._current) > MOST_DECODERS:
            self._begin_origin()
        is_current = self._view.touch(now) is Touch.CURRENT
        if not (is_current and self._origin and self.promises.are_fresh(decoder, now)):
            return None
        if not (salt := self._current.get(decoder)):
            purpose = f"{self._retired.get(decoder, 0)} {decoder}"
            name, key = f"{self._origin.token} {purpose}", self._origin.secret(self._key, purpose)
            salt = _SharedSalt(self, decoder, name, key)
            self._current[decoder] = self._in_use[name] = salt
        return salt

    def retire(self, decoder: str) -> None:
        self._note_retired({decoder: self._retired.get(decoder, 0) + 1})

    def note_spoilt(self, name: str) -> None:
        self._spoilt.append(name)
        self._note_news()

    def say(self, now: float) -> Said:
        has_any = self._origin or any(one.origin for one in self._others.values())
        if not has_any and self._view.touch(now) is Touch.CURRENT:
            self._begin_origin()
        if now >= self._due_at:
            self._said = self._say_anew(now)
        # Any snapshot may be our last.
        has_unread = any(salt.has_unread_kv for salt in self._current.values())
        if has_unread != self._said.has_unread:
            self._said = structs.replace(self._said, has_unread=has_unread)
        return self._said

    def hear(self, worker: Worker, said: Said, now: float) -> None:
        before, self._others[worker.id] = self._others.get(worker.id), said
        has_heard_us = self._view.me.id in said.promise.heard
        if not before or (has_heard_us and self._view.me.id not in before.promise.heard):
            self._note_news()
        self.promises.note_heard(worker.id, said.promise, now)
        self._greatest = max(self._greatest, said.origin)
        for name in said.spoilt:
            if salt := self._in_use.get(name):
                salt.spoil()
        if said.origin > self._origin and has_heard_us:
            self._take_origin(said.origin)
        if said.origin == self._origin:
            self._note_retired(said.retired)
        # That may have begun a new origin.
        if said.origin == self._origin:
            self.promises.rely_on(worker.id, said.promise)

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        if not (said := self._others.pop(worker.id, None)):
            return
        is_harmless = has_left and not said.has_unread and said.origin <= self._origin
        is_harmless = is_harmless and self.promises.hear_all_of(said.promise)
        # This comes first, so that open requests stay within what it has promised.
        if self._origin and not is_harmless:
            self._begin_origin()
        self.promises.forget(worker.id, is_harmless)
        self._note_news()

    def _say_anew(self, now: float) -> Said:
        horizon = min(_LONGEST_HORIZON, self._shortest_lease() / 2)
        self._promised_until = max(self._promised_until, now + horizon)
        self.margin = max(SHORTEST_LEASE, self._promised_until - now)
        left = {one.decoder: one.first_expiry(now) - now for one in self._current.values()}
        shorter = {decoder: seconds for decoder, seconds in left.items() if seconds < horizon}
        self._due_at = now + min(horizon, self.promises.shortest_horizon()) / _PROMISES_PER_HORIZON
        promise = self.promises.make(horizon, shorter, now)
        return Said(promise, self._origin, self._retired, tuple(self._spoilt))

    def _note_retired(self, counts: dict[str, int]) -> None:
        news = {decoder: n for decoder, n in counts.items() if n > self._retired.get(decoder, 0)}
        if not news:
            return
        self._retired = self._retired | news
        for decoder in news.keys() & self._current.keys():
            self._current.pop(decoder).note_retired()
        if len(self._retired) > _MOST_RETIRED:
            self._begin_origin()
        self._note_news()

    def _begin_origin(self) -> None:
        self._greatest = self._greatest.successor()
        self._take_origin(self._greatest)

    def _take_origin(self, origin: Origin) -> None:
        for salt in self._current.values():
            salt.note_retired()
        self._origin, self._retired, self._current = origin, {}, {}
        self.promises.start_afresh()
        self._note_news()

    def _note_news(self) -> None:
        self._due_at = -math.inf
        self._hurry()
