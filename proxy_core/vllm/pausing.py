"""What the query of vLLM's `/pause` means. No I/O."""

from urllib.parse import parse_qsl, urlencode

from proxy_core.errors import ProxyError

ABORT, WAIT, KEEP = "abort", "wait", "keep"
# Before `mode`, vLLM had this instead. From 0.32 on it is ignored.
_OLD_WAIT = "wait_for_inflight_requests"


def with_mode(query: str) -> str:
    """Return the query for the engines. Without a `mode`, they would abort every open request."""
    fields = [field for field in parse_qsl(query, keep_blank_values=True) if field[0] != _OLD_WAIT]
    if "mode" not in dict(fields):
        fields.append(("mode", mode_of(query)))
    return urlencode(fields)


def mode_of(query: str) -> str:
    """Raises a 400 for a mode that engines would refuse."""
    fields = dict(parse_qsl(query, keep_blank_values=True))
    waits = fields.get(_OLD_WAIT, "true").lower() not in ("false", "f", "0", "no", "n", "off")
    mode = fields.get("mode", WAIT if waits else ABORT)
    if mode not in (ABORT, WAIT, KEEP):
        raise ProxyError(400, f"mode is {mode!r:.60}, not {WAIT}, {KEEP} or {ABORT}", "mode")
    return mode
