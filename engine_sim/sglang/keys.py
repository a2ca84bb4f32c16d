"""Which of SGLang's two keys each route needs."""

from aiohttp import web

from engine_sim.config import Config
from engine_sim.generation import json_response

_OPEN = ("/health", "/ready", "/metrics", "/sim/")
_PREFER_THE_ADMIN_KEY = ("/flush_cache", "/abort_request")
_NEED_THE_ADMIN_KEY = (
    *("/pause_generation", "/continue_generation", "/start_profile", "/stop_profile"),
    *("/load_lora_adapter", "/unload_lora_adapter"),
)
_NO_ADMIN_KEY = (
    "This endpoint requires admin API key, but this server was started without one "
    "(admin-api-key). Restart with --admin-api-key to enable."
)


def denial(request: web.Request, config: Config) -> web.Response | None:
    """Return the reply to a request that lacks the right key."""
    path, key = request.path, config.api_key
    if path in _NEED_THE_ADMIN_KEY and not config.admin_api_key:
        return json_response({"error": _NO_ADMIN_KEY}, 403)
    if path in (*_NEED_THE_ADMIN_KEY, *_PREFER_THE_ADMIN_KEY):
        key = config.admin_api_key or key
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not key or path.startswith(_OPEN) or (scheme.lower(), given) == ("bearer", key):
        return None
    return json_response({"error": "Unauthorized"}, 401)
