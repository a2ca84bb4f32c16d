import asyncio

import h2.connection

from tests.support.replies import event
from tests.support.waiting import settled


async def test_an_http2_client_that_keeps_its_window_shut_pauses_the_engine(path):
    reader, writer = await asyncio.open_connection("127.0.0.1", path.front.port)
    client = h2.connection.H2Connection()
    client.initiate_connection()
    pseudo = {"method": "POST", "path": "/v1/completions", "scheme": "http", "authority": "x"}
    client.send_headers(1, [(f":{name}", value) for name, value in pseudo.items()])
    client.send_data(1, b"{}", end_stream=True)
    writer.write(client.data_to_send())
    request = await path.engine.next_request()
    request.start_stream()
    request.chunk(event("x" * 1000) * 50_000)
    assert await settled(request.writer.transport.get_write_buffer_size) > 0

    client.receive_data(await reader.read(2**20))
    client.reset_stream(1)
    writer.write(client.data_to_send())
    await asyncio.wait_for(request.closed.wait(), 5)
    writer.close()
