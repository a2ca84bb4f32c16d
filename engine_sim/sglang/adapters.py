"""SGLang's LoRA adapters. Each gives the model's own text."""

from aiohttp import web

from engine_sim.api.fields import field, schema_error
from engine_sim.api.shapes import Json
from engine_sim.api.validation import read_object
from engine_sim.config import Config
from engine_sim.generation import json_response
from engine_sim.sglang.errors import Rejected

_DISABLED = "LoRA is not enabled. Please set `--enable-lora` to enable LoRA."


class Adapters:
    """Loads and unloads adapters. Those of the config are loaded from the start."""

    def __init__(self, config: Config) -> None:
        self.loaded = {name: f"/adapters/{name}" for name in config.adapters}  # their paths
        self._ever_loaded = dict(self.loaded)
        self._is_enabled = config.enable_lora or bool(config.adapters)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/load_lora_adapter", self._load),
            web.post("/unload_lora_adapter", self._unload),
        ]

    def use(self, name: str) -> None:
        """As on SGLang, a request for an adapter that was unloaded loads it again."""
        if not self._is_enabled:
            raise Rejected(f"LoRA adapter '{name}' was requested, but LoRA is not enabled.")
        if name not in self._ever_loaded:
            raise Rejected(f"Got LoRA adapter that has never been loaded: {name}")
        self.loaded[name] = self._ever_loaded[name]

    async def _load(self, request: web.Request) -> web.Response:
        body = read_object(await request.read())
        name, path = _required(body, "lora_name"), _required(body, "lora_path")
        if not self._is_enabled:
            return self._result(_DISABLED)
        if name in self.loaded:
            return self._result(f"Failed to load LoRA adapter {name} because it is already loaded")
        self.loaded[name] = self._ever_loaded[name] = path
        return self._result("")

    async def _unload(self, request: web.Request) -> web.Response:
        name = _required(read_object(await request.read()), "lora_name")
        if not self._is_enabled:
            return self._result(_DISABLED)
        if self.loaded.pop(name, None) is None:
            return self._result(f"LoRA with name {name} does not exist.")
        return self._result("")

    def _result(self, error: str) -> web.Response:
        result = {"success": not error, "error_message": error, "loaded_adapters": self.loaded}
        return json_response(result, 400 if error else 200)


def _required(body: Json, name: str) -> str:
    if not (value := field(body, name, str, "")):
        raise schema_error(f"body.{name}", "Field required")
    return value
