"""What the proxies need to know about an API route. No I/O.

The rest of the code asks a request's `Route`, and never looks at its path. Only a reply's own
fields are read here, because a tool call's input or an echoed `metadata` can hold any JSON at all.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec

from proxy_core.errors import Cause, ProxyError
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.events import Event, framed
from proxy_core.http.field_values import is_true, whole_number
from proxy_core.http.messages import CAUSE, JSON_CONTENT, Headers
from proxy_core.http.patch import Patch
from proxy_core.vllm.aborts import Abort

Usage = dict[str, Any]

_BEYOND_ANY_CONTEXT = 2**32
_FILLED_LIST = re.compile(rb"\[\s{0,256}+[^\]]")
_NONE = msgspec.Raw(b'"none"')
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}


@dataclass(frozen=True, slots=True)
class Sequences:
    """The sequences that an engine would run for one request."""

    prompts: int = 1  # counting stops at one more than can be split
    one_sample: bool = True
    # The field, if any, that makes the sequences depend on each other, as in a beam search.
    unsplittable_field: str = ""

    @property
    def is_one(self) -> bool:
        return self.prompts == 1 and self.one_sample and not self.unsplittable_field


ONE_SEQUENCE = Sequences()


class Progress(NamedTuple):
    """What a reply, or one of its events, says about one sequence."""

    is_finished: bool
    abort: Abort | None = None
    number: int = 0  # the index of its choice


class StreamSoFar(NamedTuple):
    """What a client has been sent, on a route that numbers its events."""

    events: int
    identity: dict[str, object]  # what `identity_in` found in the first of them


class _WithUsage(msgspec.Struct):
    usage: Usage | None = None
    choices: list[msgspec.Raw] | None = None
    message: msgspec.Raw = msgspec.Raw()
    response: msgspec.Raw = msgspec.Raw()


_WITH_USAGE = msgspec.json.Decoder(_WithUsage)


class Route:
    """What one route's JSON means. This base class is a route that runs no model."""

    # Whether it runs a model. If it does not, any engine with the right tokenizer can answer.
    runs_model = False
    # Whether it generates tokens, and so has a prefill and a decode.
    generates = False
    # Before this minor version, vLLM ignores the header that names a rank behind its port.
    obeys_rank_header_since = 0
    # Since which minor version vLLM has had `cache_salt` here. It counts only if we cannot ask.
    has_salt_since: float = 11
    # Whether engines that are in use for hand-offs may lack it.
    may_lack_salt = False
    # The fields that limit a sequence's tokens. The first that is set counts.
    limit_fields: Sequence[str] = ("max_tokens",)
    default_limit: int | None = None
    # Whether clients may call it. Otherwise only a front door does, perhaps through a DP proxy.
    is_public = True
    # Whether its streams can carry token ids. Only then can they be resumed.
    streams_token_ids = False
    # Whether a stream gives its prompt's length before any output.
    opens_with_usage = False
    # Whether its output may pass through a reasoning parser or a tool parser.
    has_parsers = False
    # The fields from which vLLM drops Claude Code's billing header.
    billing_header_fields: Sequence[str] = ()
    # Whether a reply that a shutdown or a pause has cut can look like a whole one.
    hides_aborts = False

    # The names of its events, if it names them.
    error_events: Sequence[bytes] = ()
    opening_events: Sequence[bytes] = ()  # sent even if the request is going to fail
    events_after_a_token: Sequence[bytes] = ()  # opening events that wait for the first token
    last_events: Sequence[bytes] = ()
    token_event: re.Pattern[bytes] | None = None  # matches the start of an ordinary token's event
    # Whether each event has a number, which the events that we add must carry on from.
    numbers_events = False

    # This finds the few events whose `usage` is worth parsing.
    usage_pattern = re.compile(rb'"usage": ?\{')
    usage_wrapper: str | None = None  # the key under which an event may nest the `usage`
    prompt_tokens_key = "prompt_tokens"
    completion_tokens_key = "completion_tokens"

    def __init__(self, path: str, smallest_request: dict[str, object] | None = None) -> None:
        self.path = path
        self.smallest_request = smallest_request or {}  # that runs the model

    # Our own errors.

    def error_fields(self, error: ProxyError) -> dict[str, Any]:
        status, message = error.status, str(error)
        kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        return {"error": {"message": message, "type": kind, "param": error.param, "code": status}}

    def error_body(self, error: ProxyError) -> bytes:
        return msgspec.json.encode(self.error_fields(error))

    def failure_events(self, error: ProxyError, request: RequestBody, sent: StreamSoFar) -> bytes:
        """Return the last events of a stream that failed."""
        return b"data: %b\n\n" % self.error_body(error)

    def identity_in(self, opening: bytes) -> dict[str, object]:
        """For a route that `numbers_events`: return the fields that say which reply this is."""
        return {}

    # The request.

    def refuse_unsupported(self, body: RequestBody) -> None:
        """Raise a 400 for what an engine would take, but could not answer rightly."""

    def check(self, body: RequestBody, max_model_len: Callable[[], float]) -> None:
        """Raise a 400 for what only a decoder would refuse, before a prefill is spent on it."""

    def sequences(self, body: RequestBody) -> Sequences:
        return ONE_SEQUENCE

    def prompt_is_token_ids(self, body: RequestBody) -> bool:
        return False

    def has_builtin_tools(self, body: RequestBody) -> bool:
        """Say whether the request has a tool that the engine runs itself."""
        return False

    def may_hide_output(self, body: RequestBody) -> bool:
        """Say whether a parser may keep the stream silent while the engine generates tokens."""
        return self.has_tools(body) or self.hides_reasoning(body)

    def has_tools(self, body: RequestBody) -> bool:
        return _FILLED_LIST.match(body.raw("tools")) is not None

    def hides_reasoning(self, body: RequestBody) -> bool:
        # vLLM 0.18 also hides the reasoning of a request that has asked for none.
        return body.raw("reasoning_effort") == _NONE or (
            body.raw("include_reasoning") != NULL and not is_true(body, "include_reasoning")
        )

    def stated_limit(self, body: RequestBody) -> tuple[str, int] | None:
        """Return the field that limits each sequence, and its value. May raise ValueError."""
        for name in self.limit_fields:
            if (limit := whole_number(body, name)) is not None:
                return name, limit
        return (self.limit_fields[0], self.default_limit) if self.default_limit else None

    def token_limit(self, body: RequestBody) -> float:
        """Return the most tokens of one sequence. It is infinite without a valid limit."""
        try:
            stated = self.stated_limit(body)
        except ValueError:
            return math.inf
        return stated[1] if stated and 0 < stated[1] < _BEYOND_ANY_CONTEXT else math.inf

    def unseen_tokens(self, body: RequestBody) -> float:
        """Return the most tokens that an engine can generate before we see any."""
        return 0 if is_true(body, "stream") else self.token_limit(body)

    # Changes to the request.

    def one_token_patch(self, body: RequestBody) -> Patch:
        """Ask for the same prompt, with exactly one token and no stream."""
        fields = self.one_token_fields()
        fields |= {name: 1 for name in ("max_completion_tokens", "n") if name in body.fields}
        return Patch(fields | {"stream": False}, drop=("stream_options", "best_of"))

    def one_token_fields(self) -> dict[str, Any]:
        # If the text ended at once, the engine would not keep the KV.
        return {"max_tokens": 1, "min_tokens": 1}

    def id_patch(self, request_id: str) -> Patch:
        """Give the request this id in the engine."""
        return Patch(request_id=request_id)

    def prompt_fields(self, token_ids: Any) -> dict[str, Any]:
        """Replace the prompt by these ids. A route that `streams_token_ids` must have this."""
        raise NotImplementedError

    # Streams.

    def sift(self, event: bytes) -> tuple[bytes, bytes] | None:
        """This is the `Sift` for a stream whose events reach the client unchanged."""
        is_token = self.token_event and self.token_event.match(event)
        return (framed(event), b"") if is_token and event.count(b"\n\n") == 1 else None

    # How a reply ends.

    def read_reply(self, reply: bytes, request: RequestBody) -> Sequence[Progress]:
        """Read a reply that is not a stream. Raises ValueError if it is an error or nonsense."""
        raise NotImplementedError

    def may_end_in(self, events: bytes) -> bool:
        """Say, without parsing, whether the events may hold an error or the end of a sequence."""
        raise NotImplementedError

    def read_event(self, event: Event, request: RequestBody) -> Sequence[Progress]:
        """Read an event that is no error. Raises ValueError if it matters and is nonsense."""
        raise NotImplementedError

    def is_bare_end(self, event: Event) -> bool:
        """Say whether the event ends a stream without telling why, as `[DONE]` does."""
        return False

    def claims_to_be_whole(self, reply: bytes) -> bool:
        """For a route that `hides_aborts`: say whether this reply needs confirming."""
        return False

    def start_of_claim(self, events: bytes) -> int:
        """For a route that `hides_aborts`: find the event that needs confirming, or the end."""
        return len(events)

    # Usage.

    def asking_for_usage(self, body: RequestBody) -> RequestBody:
        """Return a body whose stream ends with its usage. It is the same one if that does."""
        return body

    def usage_in(self, payload: bytes) -> tuple[Usage, bool]:
        """Return the usage in a reply or an event, and whether that is all which it has to say."""
        try:
            said = _WITH_USAGE.decode(payload)
            if inner := self.usage_wrapper and getattr(said, self.usage_wrapper):
                said = _WITH_USAGE.decode(inner)
        except (ValueError, RecursionError):
            return {}, False
        return said.usage or {}, bool(said.usage) and said.choices == []

    def prompt_tokens(self, usage: Usage) -> int:
        return count_in(usage, self.prompt_tokens_key) or 0

    def cached_tokens(self, usage: Usage) -> int | None:
        return count_in(self._details(usage), "cached_tokens")

    def with_cached_tokens(self, usage: Usage, cached: int) -> Usage:
        details = self._details(usage) | {"cached_tokens": cached}
        return usage | {f"{self.prompt_tokens_key}_details": details}

    def _details(self, usage: Usage) -> Usage:
        details = usage.get(f"{self.prompt_tokens_key}_details")
        return details if isinstance(details, dict) else {}


def count_in(counts: Usage, name: str) -> int | None:
    value = counts.get(name)
    return value if isinstance(value, int) else None


def error_headers(error: ProxyError) -> Headers:
    headers = [JSON_CONTENT, *_HEADERS_BY_STATUS.get(error.status, ())]
    if error.cause is not Cause.FINAL:
        headers.append((CAUSE, error.cause.encode()))
    return headers
