"""All that the front door knows about one request. Every step is given this. No I/O."""

from collections.abc import Sequence
from enum import StrEnum

from pd_proxy.admission.claim import Claim
from pd_proxy.admission.gate import Passage
from pd_proxy.filters.base import Filter
from pd_proxy.filters.keep_alive import KeepAlive
from pd_proxy.request.history import History
from pd_proxy.request.translation import Translation
from pd_proxy.request.work import Work
from pd_proxy.scheduling.matching import Constraints
from pd_proxy.splitting.bond import Bond
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.exchange.exchange import Exchange, new_id
from proxy_core.family import EngineFamily
from proxy_core.http.body import RequestBody
from proxy_core.http.field_values import is_true
from proxy_core.observe.timeline import Decision
from proxy_core.relay.outlet import Outlet
from registry.messages import Build


class Phase(StrEnum):
    """What a request is doing. Each attempt goes through these in order, and may skip some."""

    PAUSED = "paused"  # it is held at the gate
    QUEUE = "queue"  # it waits for a rank
    PREFILL = "prefill"
    HAND_OFF = "hand_off"  # its decoder is fetching the KV
    DECODE = "decode"  # it waits for its first output, or for its whole reply
    RELAY = "relay"  # its client is being sent this attempt's stream


class RequestContext:
    """One client request, or one part of a request that has been split."""

    phase = Phase.QUEUE
    has_streamed = False  # the client has had output, so any further attempt is a resume
    build_of_stream: Build | None = None  # that of the decoder which began the stream
    prefilled_on: Rank | None = None  # last, so that it may still have the prompt cached
    was_held = _has_used_id = False
    has_begun_a_part = False

    # Its way through the deployments that serve its model.
    deployment = ""  # the name of the one that has it now
    moves = 0
    failed_by: frozenset[str] = frozenset()
    earlier_failures = 0  # the attempts that have failed in those that it has left
    _failures_of_parts = 0  # the most of any one
    _is_routed = False  # by the one that has it now

    # From its tenant.
    is_private = False  # there are other tenants, and they must not find it in a cache

    # The filters that outlast its attempts.
    merge: Filter | None = None
    usage_tap: Filter | None = None
    keep_alive: KeepAlive | None = None
    client_filters: Sequence[Filter | None] = ()  # its parts share these

    # From its deployment. `route_to` sets these anew after a pause.
    family: EngineFamily
    hides_reasoning: bool
    model: str  # the one that its engines must list
    passage: Passage
    constraints: Constraints  # on the engines of its next attempt
    history: History
    work: Work
    translation: Translation | None = None  # on a route whose streams can run as chats

    # If this is a part.
    whole: "RequestContext | None" = None
    _bond: Bond | None = None

    def __init__(
        self, exchange: Exchange, outlet: Outlet, claim: Claim, pinned: Sequence[Rank] = ()
    ) -> None:
        """A check of the cluster names the ranks that its request must use, as `pinned`."""
        self.route, self.timeline = exchange.route, exchange.timeline
        self.outlet, self.claim, self.pinned = outlet, claim, pinned
        self.all_work: list[Work] = []  # for metering: its own, or that of its parts
        body = exchange.body
        self.model_name = body.model  # as the client has it, so perhaps an alias
        self.is_streamed = is_true(body, "stream")
        self.sequences = self.route.sequences(body)
        self.token_limit = self.route.token_limit(body)
        self.exchange, self.body, self.prompt = exchange, body, Prompt(self.route, body)

    def change(self, exchange: Exchange) -> None:
        """From now on, engines get this in place of what the client sent.

        Its `prompt` stays on the client's route, since a chat in its place has only token ids.
        """
        self.exchange, self.route, self.body = exchange, exchange.route, exchange.body
        if self.route is self.prompt.route and self.body is not self.prompt.body:
            self.prompt = Prompt(self.route, self.body)

    def translate_by(self, translation: Translation | None) -> None:
        self.translation = translation

    def name_model(self, name: str) -> None:
        """The client has named none."""
        self.model_name = name
        self.change(self.exchange.with_body(self.body.changed({"model": name})))

    def go_to(self, deployment: str, exchange: Exchange) -> None:
        """`exchange` is the request as it was before any deployment changed it."""
        self.deployment = deployment
        self.timeline.note_deployment(deployment)
        self.change(exchange)

    @property
    def failed_attempts(self) -> int:
        """Those in the deployment that has it now."""
        return max(self.history.failed_attempts, self._failures_of_parts) if self._is_routed else 0

    def note_part_ended(self, part: "RequestContext") -> None:
        self._failures_of_parts = max(self._failures_of_parts, part.failed_attempts)

    def leave(self, why: str, is_for_good: bool) -> None:
        """It goes on to another deployment. What this one has done for it does not count."""
        self.timeline.note(Decision.REROUTED, f"left {self.deployment}: {why}")
        self.moves += 1
        self.earlier_failures += self.failed_attempts
        if is_for_good:
            self.failed_by |= {self.deployment}
        self.claim.settle()
        self.forget_work()
        self.phase, self._failures_of_parts = Phase.QUEUE, 0
        self._is_routed = False

    def admit(self, claim: Claim, is_private: bool, usage_tap: Filter) -> None:
        self.claim, self.is_private, self.usage_tap = claim, is_private, usage_tap

    def show_through(self, filters: Sequence[Filter | None], keep_alive: KeepAlive | None) -> None:
        self.client_filters, self.keep_alive = filters, keep_alive

    def route_to(
        self, family: EngineFamily, passage: Passage, constraints: Constraints, history: History
    ) -> None:
        self.family, self.hides_reasoning = family, family.requests.hides_reasoning(self.body)
        self.model, self.passage, self.constraints = constraints.model, passage, constraints
        self.history, self._is_routed = history, True
        self.work = Work()
        self.all_work.append(self.work)

    def forget_work(self) -> None:
        for work in self.all_work:
            work.forget()
        self.claim.note_split(0)
        self.has_begun_a_part = False

    def hold(self) -> None:
        """It waits out a pause, and what has been done for it so far does not count."""
        self.forget_work()
        self.was_held = True
        self.enter(Phase.PAUSED)

    def part(self, body: RequestBody, merge: Filter, bond: Bond) -> "RequestContext":
        """Return the context for one of its sequences."""
        self.timeline.note_part()
        part = RequestContext(self.exchange.with_new_id().with_body(body), self.outlet, self.claim)
        part.whole, part.all_work, part.is_private = self, self.all_work, self.is_private
        part.merge, part.client_filters, part._bond = merge, self.client_filters, bond
        part.prefilled_on = bond.prefiller
        part.keep_alive, part.earlier_failures = self.keep_alive, self.earlier_failures
        return part

    def keep_to_weights(self, of_decoder: Build | None = None) -> None:
        """A part keeps to the weights of the first decoder that any part has had."""
        if bond := self._bond:
            if of_decoder:
                bond.note_decoder(of_decoder, self.passage)
            self.constraints = bond.bind(self.passage, self.constraints)

    def note_prefiller(self, prefiller: Rank) -> None:
        self.prefilled_on = prefiller

    def note_decode_sent(self) -> None:
        self.passage.note_arrived(is_awaited=not self.family.probes.CAN_PAUSE_WHEN_IDLE)
        if self._bond:
            self._bond.note_prefilled(self.prefilled_on)

    def constrain(self, constraints: Constraints) -> None:
        self.constraints = constraints

    def do_without_prefiller(self, cause: str, distrusts_kv: bool = False) -> None:
        self.history.prefill_locally(cause, distrusts_kv)
        self.constraints = self.constraints._replace(needs_prefiller=False)

    def continue_with(self, body: RequestBody) -> None:
        """Its stream has been cut, and this request carries on from there."""
        self.change(self.exchange.with_body(body))
        self.token_limit = self.route.token_limit(body)
        self.constraints = self.constraints._replace(began_on=self.build_of_stream)

    def id_for_legs(self) -> str:
        """Each attempt has its own, since engines may hold something under an earlier one's."""
        is_first, self._has_used_id = not self._has_used_id, True
        return (self.exchange.request_id if is_first else new_id()).decode()

    def begin_attempt(self) -> Passage:
        """Raises if a pause forbids that."""
        self.phase = Phase.QUEUE
        return self.passage.begin_attempt()

    def enter(self, phase: Phase) -> None:
        """Move on within an attempt. A prefill that overlaps the relay does not take it back."""
        if self.phase is not Phase.RELAY:
            self.phase = phase
        if self.whole:
            self.whole.phase = phase
            if phase is not Phase.QUEUE:
                self.whole.has_begun_a_part = True
                self.claim.note_part_begun()
            self.whole.has_streamed |= phase is Phase.RELAY

    def begin_relay(self, build: Build) -> None:
        self.claim.commit()
        self.enter(Phase.RELAY)
        self.has_streamed, self.build_of_stream = True, self.build_of_stream or build
        self.passage.bind(self.passage.pauses)

    def close(self) -> None:
        self.claim.settle()
        if self.keep_alive:
            self.keep_alive.close()
