"""Loading and unloading LoRA adapters while the engine runs.

An adapter's `lora_path` is a file with a whole number in it, which acts as a weights version.
"""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine_sim.api.fields import Refusal, field
from engine_sim.config import Adapter, Config
from engine_sim.rank import Rank


async def read(body: dict[str, Any], config: Config) -> Adapter:
    name, path = field(body, "lora_name", str, ""), field(body, "lora_path", str, "")
    if not (name and path):
        raise Refusal("An adapter needs a 'lora_name' and a 'lora_path'.")
    if name == config.model:
        raise Refusal(f"The lora adapter '{name}' conflicts with a served base model.")
    if name in config.loaded_adapters and not field(body, "load_inplace", bool, False):
        raise Refusal(f"The lora adapter '{name}' has already been loaded.")
    try:
        return Adapter(name, path, int(await asyncio.to_thread(Path(path).read_text)))
    except OSError:
        raise Refusal(f"No adapter found for {path}", status=404) from None
    except ValueError:
        raise Refusal(f"{path} is not an adapter", status=500) from None


def load(adapter: Adapter, config: Config, ranks: list[Rank]) -> Config:
    """As in vLLM, what is cached under this name and path stays, whatever the file now holds."""
    for rank in ranks:
        rank.cache.outdate(adapter.cache_key)
    return replace(config, loaded_adapters={**config.loaded_adapters, adapter.name: adapter})


def unload(name: str, config: Config) -> Config:
    if name not in config.loaded_adapters:
        raise Refusal(f"The lora adapter '{name}' cannot be found.", status=404)
    others = {key: one for key, one in config.loaded_adapters.items() if key != name}
    return replace(config, loaded_adapters=others)
