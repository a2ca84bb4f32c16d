"""Messages in both directions between a supervisor and one of its workers."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar

from msgspec import msgpack

T = TypeVar("T")

_LENGTH_BYTES = 4


class Channel(Generic[T]):
    """One end of a socket pair. Iterate over it for what arrives, until the other end closes."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, schema: Any):
        self._reader, self._writer = reader, writer
        self._decoder: msgpack.Decoder[T] = msgpack.Decoder(schema)

    @classmethod
    async def over(cls, sock: socket.socket, schema: Any) -> "Channel[Any]":
        """`schema` is the type of what arrives."""
        return cls(*await asyncio.open_unix_connection(sock=sock), schema)

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    def send(self, message: object) -> None:
        """It never waits. Once the other end has gone, the message is dropped."""
        if not self._writer.is_closing():
            data = msgpack.encode(message)
            self._writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)

    async def __aiter__(self) -> AsyncIterator[T]:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                yield self._decoder.decode(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.close()
