"""What the proxies need to know about an API route. No I/O.

The rest of the code asks a request's `Route`, and never looks at its path. Only a reply's own
fields are read here, because a tool call's input or an echoed `metadata` can hold any JSON at all.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec

from proxy_core.api.events import Payload, Usage
from proxy_core.api.media import excess_bytes
from proxy_core.errors import Cause, ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.field_values import whole_number
from proxy_core.http.messages import CAUSE, JSON_CONTENT, Headers

_BEYOND_ANY_CONTEXT = 2**32
_FILLED_LIST = re.compile(rb"\[\s{0,256}+[^\]]")
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}


@dataclass(frozen=True, slots=True)
class Sequences:
    """The sequences that an engine would run for one request."""

    prompts: int = 1  # counting stops at one more than can be split
    samples: float = 1  # of each prompt; infinite if `n` is odd, and for the engine to judge
    # The field, if any, that makes the sequences depend on each other, as in a beam search.
    unsplittable_field: str = ""
    count: int = 1  # of them all, as nearly as we can tell, for counting load and limits
    must_be_split: bool = False  # an engine would answer with a list, even of one

    @property
    def is_one(self) -> bool:
        is_plain = not (self.unsplittable_field or self.must_be_split)
        return self.prompts == 1 and self.samples == 1 and is_plain

    @property
    def choices(self) -> float:
        """How many choices the reply has. It is infinite if we cannot tell."""
        return math.inf if self.unsplittable_field else self.prompts * self.samples


ONE_SEQUENCE = Sequences()


class StreamSoFar(NamedTuple):
    """What a client has been sent, on a route that numbers its events."""

    events: int
    identity: dict[str, object]  # as the first of them gave it


class Route:
    """What one route's JSON means. This base class is a route that runs no model."""

    # Whether it runs a model. If it does not, any engine with the right tokenizer can answer.
    runs_model = False
    # Whether it generates tokens, and so has a prefill and a decode.
    generates = False
    # The fields that make up its prompt, in the order in which chat templates render them, so that
    # a longer conversation extends the text.
    prompt_fields: Sequence[str] = ()
    fields_with_parts: Sequence[str] = ()  # those of them that can hold pictures and other media
    media_fields: Sequence[str] = ()  # other fields, which hold nothing but media
    ids_field = "prompt"  # it holds the prompt, if that is token ids
    truncation_field = "truncate_prompt_tokens"  # it gives the length to which each prompt is cut
    # The fields that limit a sequence's tokens. The first that is set counts.
    limit_fields: Sequence[str] = ("max_tokens",)
    default_limit: int | None = None
    minimum_field, seed_field = "min_tokens", "seed"
    # Whether clients may call it. Otherwise only a front door does, perhaps through a DP proxy.
    is_public = True
    # Whether it is for the rank that has the open request with the same X-Request-Id.
    follows_request = False
    # What an operator must do for engines to serve it, if they do not by default.
    cure_if_missing = ""
    # Whether its output is token ids. Then the client has had every id that we have seen.
    streams_ids = False
    # Whether a stream gives its prompt's length before any output.
    opens_with_usage = False
    # Whether a reply names the model as the client did, and not as the engine does.
    names_asked_model = False
    # Whether its output may pass through a reasoning parser or a tool parser.
    has_parsers = False
    # The fields from which vLLM drops Claude Code's billing header.
    billing_header_fields: Sequence[str] = ()

    # What we read of its replies and events.
    payload: type[Payload] = Payload
    # The names of its events, if it names them.
    error_events: Sequence[bytes] = ()
    opening_events: Sequence[bytes] = ()  # sent even if the request is going to fail
    events_after_a_token: Sequence[bytes] = ()  # opening events that wait for the first token
    last_events: Sequence[bytes] = ()
    finish_events: Sequence[bytes] = ()  # they say why the reply ended
    bare_end: bytes | None = None  # it ends a stream without saying why
    token_event: re.Pattern[bytes] | None = None  # matches the start of an ordinary token's event

    prompt_tokens_key, prompt_details_key = "prompt_tokens", "prompt_tokens_details"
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

    # The request.

    def refuse_unsupported(self, body: RequestBody) -> None:
        """Raise a 400 for what an engine would take, but could not answer rightly."""

    def with_model(self, body: RequestBody) -> RequestBody:
        """Return the request with its model in `model`, if the route has another field for that."""
        return body

    def sampling(self, body: RequestBody) -> RequestBody:
        """Return the object that has the request's token limits, `n` and seed."""
        return body

    def with_sampling(
        self, body: RequestBody, put: Mapping[str, object], drop: Collection[str] = ()
    ) -> RequestBody:
        """Return the request with some fields of that object set or removed."""
        return body.changed(put, drop)

    def sequences(self, body: RequestBody) -> Sequences:
        return ONE_SEQUENCE

    def count_prompts(self, body: RequestBody) -> int:
        return 1

    def each_prompt(self, body: RequestBody) -> Sequence[RequestBody]:
        """Return a request for each of its prompts. May raise a 400."""
        return [body]

    def seed_of_sample(self, seed: int, sample: int) -> int:
        # vLLM seeds its samples in this way, and reads -1 as no seed.
        return seed if seed == -1 else seed + sample

    def size_as_text(self, body: RequestBody) -> int:
        """Return the bytes of a text that has about as many tokens as all its prompts."""
        size, fields = 0, body.fields
        for name in self.prompt_fields:
            if name in fields:
                size += len(fields[name])
                if name in self.fields_with_parts:
                    size -= excess_bytes(body, name)
        return size

    def prompt_is_token_ids(self, body: RequestBody) -> bool:
        return False

    def has_builtin_tools(self, body: RequestBody) -> bool:
        """Say whether the request has a tool that the engine runs itself."""
        return False

    def has_tools(self, body: RequestBody) -> bool:
        return _FILLED_LIST.match(body.raw("tools")) is not None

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

    # Usage.

    def asking_for_usage(self, body: RequestBody) -> Mapping[str, object]:
        """Return the fields that make a stream end with its usage, unless it does already."""
        return {}

    def prompt_tokens(self, usage: Usage) -> int:
        return count_in(usage, self.prompt_tokens_key) or 0

    def cached_tokens(self, usage: Usage) -> int | None:
        details = usage.get(self.prompt_details_key)
        return count_in(details, "cached_tokens") if type(details) is dict else None

    def with_cached_tokens(self, usage: Usage, cached: int) -> Usage:
        details = usage.get(self.prompt_details_key)
        others = details if type(details) is dict else {}
        return usage | {self.prompt_details_key: others | {"cached_tokens": cached}}


def count_in(counts: Usage, name: str) -> int | None:
    value = counts.get(name)
    return value if type(value) is int else None


def error_headers(error: ProxyError) -> Headers:
    headers = [JSON_CONTENT, *_HEADERS_BY_STATUS.get(error.status, ())]
    if error.cause is not Cause.FINAL:
        headers.append((CAUSE, error.cause.encode()))
    return headers
