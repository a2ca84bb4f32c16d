"""Loading or unloading an adapter on many engines, and reading what each has made of that."""

import asyncio
import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any

import msgspec

from proxy_core.endpoints import control
from proxy_core.endpoints.asking import Answer, Asker, Unreachable
from proxy_core.endpoints.control import Control, KeyFor
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import ProxyError
from proxy_core.http import paths
from proxy_core.http.decoding import decode, decode_or_none

# An engine may have to download the adapter.
LOAD = Control(paths.LOAD_ADAPTER, paths.LOAD_ADAPTER, 300)
UNLOAD = Control(paths.UNLOAD_ADAPTER, paths.UNLOAD_ADAPTER, 300)
CONTROLS = LOAD, UNLOAD

_LONGEST_MESSAGE = 500


class Order(msgspec.Struct, frozen=True):
    """What we read of an operator's body. The engines get all of it."""

    lora_name: Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
    load_inplace: bool = False


class Outcome(StrEnum):
    DONE = "done"
    REFUSED = "refused"  # it is as it was
    DOWN = "down"  # its process has ended, and its adapters with it
    UNKNOWN = "unknown"


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one engine has made of an order."""

    url: str
    outcome: Outcome
    message: str
    status: int = 0  # that of its own answer to the order
    node: str = ""  # the URL of the DP proxy that it is behind

    @property
    def name(self) -> str:
        return f"{self.url} behind {self.node}" if self.node else self.url


class _Error(msgspec.Struct):
    message: str = ""


class _Said(msgspec.Struct):
    """The answers of vLLM, SGLang and a DP proxy, as far as they are JSON."""

    success: bool = True
    error: _Error | str = ""
    message: str = ""
    error_message: str | None = None
    engines: list[Result] = []

    @property
    def words(self) -> str:
        error = self.error if isinstance(self.error, str) else self.error.message
        return error or self.error_message or self.message


_NOT_LOADED = re.compile(r"LoRA with name .+ does not exist")
_ORDER, _SAID = msgspec.json.Decoder(Order), msgspec.json.Decoder(_Said)


def read_order(body: bytes) -> Order:
    try:
        return decode(_ORDER, body)
    except ValueError as error:
        raise ProxyError(400, f"cannot read the adapter's name: {error}", "lora_name") from None


async def tell_all(
    endpoints: Iterable[Endpoint], asker: Asker, what: Control, body: bytes, key_for: KeyFor
) -> list[Result]:
    """A DP proxy's result is that of each of its ranks."""

    order = read_order(body)
    is_replacement = what is LOAD and order.load_inplace

    async def replace(engine: Endpoint, key: str) -> Result:
        name = msgspec.json.encode({"lora_name": order.lora_name})
        unloaded = await control.send(engine, asker, UNLOAD, "", key, name)
        [result] = _read(engine, LOAD, await control.send(engine, asker, LOAD, "", key, body))
        # If it has refused the new weights, it is not as it was.
        has_lost_it = unloaded.status == 200 and result.outcome is Outcome.REFUSED
        return msgspec.structs.replace(result, outcome=Outcome.UNKNOWN) if has_lost_it else result

    async def tell(endpoint: Endpoint) -> list[Result]:
        key, can_replace = key_for(endpoint), endpoint.family.probes.REPLACES_ADAPTERS
        try:
            if is_replacement and not (can_replace or endpoint.is_node):
                return [await replace(endpoint, key)]
            answer = await control.send(endpoint, asker, what, "", key, body)
        except OSError as error:
            return [Result(endpoint.address.url, _without_answer(endpoint, error), str(error))]
        return _read(endpoint, what, answer)

    # An engine that has both roles would refuse the second order.
    once_each = {endpoint.address: endpoint for endpoint in endpoints}.values()
    return [one for results in await asyncio.gather(*map(tell, once_each)) for one in results]


async def list_anew(endpoints: Iterable[Endpoint], prober: Prober) -> None:
    """Wait until requests are routed by the models that the engines have now."""
    answering = [one for one in endpoints if one.lifecycle.answers]
    for endpoint in answering:
        prober.doubt_listing(endpoint)
    await asyncio.gather(*map(prober.probe, answering))


def answer_for(results: list[Result], **more: object) -> tuple[dict[str, Any], int]:
    """If all engines refuse alike, that is our status too, since their clients go by it."""
    failed = {one.name: one.message for one in results if one.outcome is not Outcome.DONE}
    statuses = {one.status if one.outcome is Outcome.REFUSED else 0 for one in results}
    status = (len(statuses) == 1 and max(statuses)) or 500
    answer = {
        "success": not failed,
        "error_message": "; ".join(dict.fromkeys(failed.values())),
        "failed": list(failed),
        "reasons": failed,
        "engines": msgspec.to_builtins(results),
    }
    return answer | more, max(status, 400) if failed else 200


def _without_answer(endpoint: Endpoint, error: OSError) -> Outcome:
    # A DP proxy's ranks outlive it, with their adapters.
    if control.is_dead(endpoint, error) and not endpoint.is_node:
        return Outcome.DOWN
    return Outcome.REFUSED if isinstance(error, Unreachable) else Outcome.UNKNOWN


def _read(endpoint: Endpoint, what: Control, answer: Answer) -> list[Result]:
    url, status = endpoint.address.url, answer.status
    said = decode_or_none(_SAID, answer.body) or _Said()
    if endpoint.is_node and said.engines:
        return [msgspec.structs.replace(one, node=url) for one in said.engines]
    # A 404 can also be for the adapter, and the engine then says so.
    is_for_adapter = status == 404 and said.words and not endpoint.is_node
    if not is_for_adapter and (why := control.why_turned_away(endpoint, what, status)):
        return [Result(url, Outcome.REFUSED, why)]
    words = (said.words or answer.body.decode(errors="replace"))[:_LONGEST_MESSAGE]
    if status == 200 and said.success:
        return [Result(url, Outcome.DONE, words, status)]
    # SGLang says 400 where vLLM says 404.
    status = 404 if what is UNLOAD and _NOT_LOADED.search(words) else status
    outcome = Outcome.REFUSED if status < 500 else Outcome.UNKNOWN
    return [Result(url, outcome, words or f"it answered {status}", status)]
