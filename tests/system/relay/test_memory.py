"""A prompt can be 100 MB, so it must not wait for the garbage collector."""

import asyncio
import gc

import pytest

from proxy_core.http.body import RequestBody
from tests.support.mock_engine import decoded
from tests.support.replies import END, event
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until


@pytest.fixture
def bodies_alive():
    gc.collect()
    gc.freeze()
    gc.disable()
    yield lambda: sum(isinstance(thing, RequestBody) for thing in gc.get_objects())
    gc.enable()


@pytest.mark.parametrize("route", [COMPLETIONS, f"{COMPLETIONS}/"], ids=["short cut", "quart"])
async def test_a_body_is_freed_however_its_request_ends(path, rig, bodies_alive, route):
    def streaming(request):
        request.start_stream()
        request.chunk(event(1))

    for ending in [
        lambda request, client: decoded(request),
        lambda request, client: (streaming(request), request.end_stream(END)),
        lambda request, client: (request.writer.write(b"HTTP/1.1"), request.cut()),
        lambda request, client: (streaming(request), request.cut()),
        lambda request, client: client.cancel(),
    ]:
        posting = path.front.posting(path=route)
        request = await path.engine.next_request()
        assert bodies_alive()
        ending(request, posting)
        await asyncio.wait([posting], timeout=10)
        await rig.books_at_zero()
        await until(lambda: not bodies_alive())
