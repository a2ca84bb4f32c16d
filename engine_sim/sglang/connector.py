"""A decoder's side of the hand-off: it joins a room, and takes whatever KV is put there."""

import asyncio
import contextlib

import aiohttp
import msgspec

from engine_sim.api.validation import Job
from engine_sim.kv.base import Dialect, Loaded, retrieve_exception
from engine_sim.kv.channel import Channel
from engine_sim.kv.prefix_cache import SOMEONE_ELSES_KV
from engine_sim.sglang.rooms import JOIN, NO_TRANSFER, Booking, Kv, Rooms, failure

_STAGE = "Decode transfer"
_SECONDS_TO_REACH = 15.0


class RoomConnector(Dialect):
    """Loads the KV of the bookings in a job's `kv_params`. Only a decoder's jobs have any."""

    def __init__(self, channel: Channel, rooms: Rooms, session: aiohttp.ClientSession) -> None:
        super().__init__(channel)
        self.has_prefix_cache = channel.config.disaggregation_mode != "decode"
        self._rooms = rooms
        self._session = session

    async def load(self, job: Job, mishap: str) -> Loaded | None:
        joins = [asyncio.create_task(self._join(one)) for one in job.kv_params.get("bookings", ())]
        try:
            loaded = await asyncio.gather(*joins)
        finally:
            for join in joins:
                join.add_done_callback(retrieve_exception)
                join.cancel()
        job.kv_params["cached_tokens"] = sum(kv.cached_tokens for kv in loaded)
        return [kv.context for kv in loaded]

    def cached_tokens(self, job: Job) -> int | None:
        return job.kv_params.get("cached_tokens")

    async def _join(self, booking: Booking) -> Kv:
        if booking.host == NO_TRANSFER:
            return Kv(SOMEONE_ELSES_KV, 0)
        address = f"{booking.host}:{booking.port}"
        async with self._rooms.wait(booking.room, _STAGE):
            # An engine on loopback sends nothing off its machine, whatever host a test names.
            if booking.host and (
                _is_local(booking.host) or not _is_local(self.channel.config.host)
            ):
                with contextlib.suppress(aiohttp.ClientError, msgspec.DecodeError):
                    return await self._fetch(address, booking)
            # SGLang's heartbeat watches only the prefillers that it has once reached.
            if address not in self._rooms.prefillers:
                await asyncio.sleep(_SECONDS_TO_REACH)
                cause = f"Could not fetch prefill parallel info from {address} after 15 attempts"
                raise failure("Decode handshake", booking.room, cause)
        cause = f"Lost connection with prefill instance (bootstrap_addr: {address})"
        raise failure(_STAGE, booking.room, cause)

    async def _fetch(self, address: str, booking: Booking) -> Kv:
        async with self._session.post(
            f"http://{address}{JOIN}",
            json=[booking.room, booking.prefill_rank],
            timeout=aiohttp.ClientTimeout(),
            raise_for_status=True,
        ) as response:
            self._rooms.prefillers.add(address)
            return msgspec.json.decode(await response.read(), type=Kv)


def _is_local(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")
