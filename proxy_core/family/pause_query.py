"""The query of an operator's /pause. It is vLLM's, whatever the engines are."""

from urllib.parse import parse_qsl, urlencode

from proxy_core.errors import ProxyError

# What a pause does to open requests.
ABORT, WAIT, KEEP = "abort", "wait", "keep"
# Before `mode`, /pause had this instead. From vLLM 0.32 on it is ignored.
_OLD_WAIT = "wait_for_inflight_requests"
_FALSE = ("false", "f", "0", "no", "n", "off")


def pause_mode(query: str) -> str:
    """Raises a 400 for a query that engines would refuse."""
    fields = dict(parse_qsl(query, keep_blank_values=True))
    waits = fields.get(_OLD_WAIT, "true").lower() not in _FALSE
    mode = fields.get("mode", WAIT if waits else ABORT)
    if mode not in (ABORT, WAIT, KEEP):
        raise ProxyError(400, f"mode is {mode!r:.60}, not {WAIT}, {KEEP} or {ABORT}", "mode")
    return mode


def clears_cache(query: str) -> bool:
    return dict(parse_qsl(query)).get("clear_cache", "true").lower() not in _FALSE


def pause_query(query: str) -> str:
    """Return the query for the engines."""
    fields = [one for one in parse_qsl(query, keep_blank_values=True) if one[0] != _OLD_WAIT]
    # Without a `mode`, the engines would abort every open request.
    if "mode" not in dict(fields):
        fields.append(("mode", pause_mode(query)))
    return urlencode(fields)
