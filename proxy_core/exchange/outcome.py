"""How a request ended, and the one log line that explains it."""

import functools
import logging
from typing import TYPE_CHECKING

from proxy_core.api.events import Ending
from proxy_core.errors import OverLimit, ProxyError, for_log
from proxy_core.exchange.client_keys import KeyUse
from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.http.messages import Reply
from proxy_core.observe.logs import Fields, log_request
from proxy_core.observe.observer import CLIENT_LEFT, Observer
from proxy_core.observe.timeline import Problem, Timeline

if TYPE_CHECKING:
    from opentelemetry.trace import Span

log = logging.getLogger(__name__)

# None stands for a client that has left.
Result = Reply | Ending | ProxyError | None

_LONGEST_NAME = 200
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_ERROR_EVENT = Problem("error_event", "an engine ended the stream in an error event")


def status_of(result: Result) -> int:
    """Return the status to count, even if a stream had begun with 200."""
    if isinstance(result, Reply):
        return result.head.status
    if isinstance(result, Ending):
        return 200 if result is Ending.DONE else 500
    return result.status if result else CLIENT_LEFT


def report(observer: Observer, exchange: Exchange, result: Result, span: "Span | None") -> None:
    """Count the request that has just ended, log it, and end its span."""
    timeline, key, status = exchange.timeline, exchange.key, status_of(result)
    problem = None if status < 400 else _problem_of(result, timeline)
    observer.count(exchange.route, status, isinstance(result, OverLimit))
    observer.note_times(exchange.route, timeline, key.tenant)
    if not (span or log.isEnabledFor(logging.INFO)):
        return
    ms = round(1000 * (timeline.count_time() - timeline.started))
    fields = functools.partial(_fields, exchange, status, problem, ms)
    log_request(log, _text(exchange, _words(result, status, problem), problem, ms), fields)
    if span and observer.tracing:
        observer.tracing.end(span, exchange.route, fields(), timeline)


def report_refusal(
    path: str, request_id: bytes, host: str, error: ProxyError, key: KeyUse | None = None
) -> None:
    """Log a request that was refused before it became an exchange. `key` is its key, if valid."""
    if not log.isEnabledFor(logging.INFO):
        return
    public_id, path, reason = printable(request_id), path[:_LONGEST_NAME], for_log(error)
    who = f" tenant={key.tenant} key={key.label}" if key and key.label else ""
    fields: Fields = {
        "request_id": public_id,
        "route": path,
        "status": error.status,
        "tenant": key and key.tenant,
        "key": (key and key.label) or None,
        "host": host,
        "error": error.kind,
        "reason": reason,
    }
    message = f"{_word(path)} id={_word(public_id)}{who} from {host}: {error.status} {reason}"
    log_request(log, message, fields.copy)


def _problem_of(result: Result, timeline: Timeline) -> Problem | None:
    if isinstance(result, ProxyError):
        return Problem.of(result)
    if result is Ending.ERROR:
        timeline.note_failure_passed_on(_ERROR_EVENT)
    return timeline.last_problem if result else None


def _words(result: Result, status: int, problem: Problem | None) -> str:
    if isinstance(result, Ending):
        return f"200 {result.value}"
    if problem:
        return f"{status} {problem.message}"
    return str(status) if result else "client left"


def _text(exchange: Exchange, outcome: str, problem: Problem | None, ms: int) -> str:
    """This says what `_fields` does, and leaves out what is empty. It is written out for speed."""
    timeline, key, public_id = exchange.timeline, exchange.key, exchange.public_id
    line = f"{exchange.route.path} id={_word(printable(public_id))}"
    if (engine_id := timeline.engine_id or exchange.request_id) != public_id:
        line += f" engine_id={_word(printable(engine_id))}"
    line += f" tenant={key.tenant} key={key.label}" if key.label else f" tenant={key.tenant}"
    if timeline.model:
        line += f" model={_word(timeline.model[:_LONGEST_NAME])}"
    if timeline.deployment:
        line += f" deployment={timeline.deployment}"
    if timeline.parts:
        line += f" parts={timeline.parts}"
    (prompt, is_prompt_exact), (cached, is_cached_exact), (made, is_made_exact) = timeline.counts
    if prompt:
        line += f" prompt_tokens={'' if is_prompt_exact else '~'}{prompt}"
        if is_cached_exact:
            line += f" cached_tokens={cached}"
        line += f" completion_tokens={'' if is_made_exact else '~'}{made}"
    paused, queue, prefill, hand_off, decode = timeline.seconds.values()
    line += (
        f" paused_ms={round(1000 * paused)} queue_ms={round(1000 * queue)}"
        f" prefill_ms={round(1000 * prefill)} hand_off_ms={round(1000 * hand_off)}"
        f" decode_ms={round(1000 * decode)}"
    )
    if timeline.is_streamed and timeline.first_output_at:
        line += f" first_token_ms={round(1000 * (timeline.first_output_at - timeline.started))}"
    if problem:
        line += f" error={problem.kind}"
    for (decision, why), (_, times) in timeline.decisions.items():
        line += f" {decision}={why!r}" if times == 1 else f" {decision}={why!r} ({times} times)"
    return f"{line} via [{', '.join(timeline.via)}] {ms} ms: {outcome}"


def _fields(exchange: Exchange, status: int, problem: Problem | None, ms: int) -> Fields:
    timeline, key = exchange.timeline, exchange.key
    fields: Fields = {
        "request_id": printable(exchange.public_id),
        "engine_id": printable(timeline.engine_id or exchange.request_id),
        "route": exchange.route.path,
        "status": status,
        "tenant": key.tenant,
        "key": key.label or None,
        "model": timeline.model[:_LONGEST_NAME] or None,
        "deployment": timeline.deployment or None,
        "via": timeline.via,
        "ms": ms,
    }
    if timeline.parts:
        fields["parts"] = timeline.parts
    if (counts := timeline.counts)[0][0]:
        estimated = fields["estimated"] = []
        for name, (tokens, is_exact) in zip(_COUNTS, counts, strict=True):
            # We have no way to estimate what was cached.
            if is_exact or name != "cached_tokens":
                fields[name] = tokens
                if not is_exact:
                    estimated.append(name)
    for phase, seconds in timeline.seconds.items():
        fields[f"{phase}_ms"] = round(1000 * seconds)
    if timeline.is_streamed and timeline.first_output_at:
        fields["first_token_ms"] = round(1000 * (timeline.first_output_at - timeline.started))
    if problem:
        fields["error"], fields["reason"] = problem.kind, problem.message
    if timeline.decisions:
        fields["decisions"] = [
            {"decision": decision.value, "why": why, "times": times}
            for (decision, why), (_, times) in timeline.decisions.items()
        ]
    return fields


def _word(text: str) -> str:
    """A client's text must not pass for further fields of the line."""
    return repr(text) if " " in text or "'" in text or not text.isprintable() else text
