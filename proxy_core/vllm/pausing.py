"""What the query of vLLM's `/pause` means. No I/O."""

from urllib.parse import parse_qs

from proxy_core.errors import ProxyError

ABORT, WAIT, KEEP = "abort", "wait", "keep"
# Before `mode`, vLLM had this instead.
_OLD_WAIT = "wait_for_inflight_requests"


def with_mode(query: str) -> str:
    """vLLM's own default would abort every open request."""
    fields = parse_qs(query)
    has_mode = "mode" in fields or _OLD_WAIT in fields
    return query if has_mode else "&".join(filter(None, [query, f"mode={WAIT}"]))


def mode_of(query: str) -> str:
    """Raises a 400 for a mode that engines would refuse."""
    fields = parse_qs(query)
    waits = fields.get(_OLD_WAIT, [""])[-1].lower() in ("true", "1", "yes", "on")
    mode = fields.get("mode", [WAIT if waits else ABORT])[-1]
    if mode not in (ABORT, WAIT, KEEP):
        raise ProxyError(400, f"mode is {mode!r:.60}, not {WAIT}, {KEEP} or {ABORT}", "mode")
    return mode
