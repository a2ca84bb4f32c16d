"""What someone who adds a filter can rely on."""

import re
import textwrap
from pathlib import Path

import pytest

from engine_sim.faults import Fault
from pd_proxy import handler
from pd_proxy.filters.base import Filter
from pd_proxy.request.filters import add_client_filters
from tests.support.cluster import start_cluster, stat
from tests.support.replies import question, right_answer
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES

GUIDE = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text()
RIGHT = right_answer(COMPLETIONS, "hi", 20)


@pytest.fixture
def add(monkeypatch):
    def add(make):
        def with_one_more(request, interval):
            add_client_filters(request, interval)
            request.show_through([*request.client_filters, make()], request.keep_alive)

        monkeypatch.setattr(handler, "add_client_filters", with_one_more)

    return add


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_the_guides_example_works_whole_streamed_and_resumed(rig, add, way):
    example = {}
    exec(textwrap.dedent(re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1]), example)
    add(example["UpperCase"])
    cluster = await start_cluster(rig, "nixl", way=way)
    assert RIGHT.upper() != RIGHT
    for stream, is_cut in [(False, False), (True, False), (True, True)]:
        if is_cut:
            cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=5))
        answer = await cluster.pd.post(question(COMPLETIONS, "hi", 20, stream))
        assert answer.texts == [RIGHT.upper()]
        assert not re.search(rb'token_ids":\[|transfer_params":\{', answer.body)
    for path in (CHAT, MESSAGES):
        answer = await cluster.pd.post(question(path, "hi", 20, stream=True), path)
        assert answer.texts == [right_answer(path, "hi", 20)]


@pytest.mark.parametrize("stream", [False, True])
async def test_one_filter_sees_all_of_a_split_request_once(rig, add, stream):
    texts = []

    class Collect(Filter):
        def on_events(self, events):
            for event in events:
                self.on_reply(event)
            return events

        def on_reply(self, reply):
            reply.rewrite(lambda said: texts.extend((self, one["text"]) for one in said["choices"]))

    add(Collect)
    cluster = await start_cluster(rig, "ascend-simple")
    answer = await cluster.pd.post(question(COMPLETIONS, "hi", 20, stream) | {"n": 2})
    assert len({one for one, _ in texts}) == 1
    assert sorted("".join(text for _, text in texts)) == sorted("".join(answer.texts))


async def test_a_filter_that_delays_events_loses_none_in_a_resume(rig, add):
    class OneBehind(Filter):
        needs_tokens, delayed = True, ()

        def on_events(self, events):
            *shown, last = *self.delayed, *events
            self.delayed = [last]
            return [*shown, last] if last.is_last else shown

    add(OneBehind)
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=5))
    assert (await cluster.pd.post(question(COMPLETIONS, "hi", 20, True))).texts == [RIGHT]


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("method", ["on_events", "on_notes"])
async def test_a_bug_in_a_filter_ends_its_stream_and_blames_no_engine(
    rig, add, caplog, way, method
):
    add(type("Buggy", (Filter,), {method: lambda self, things: {}["missing"]}))
    cluster = await start_cluster(rig, "nixl", way=way)
    # Tokens can take the lane only if they come after the opening has been relayed.
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=200))
    answer = await cluster.pd.post(question(COMPLETIONS, "hi", 300, stream=True))
    assert b"the proxy failed with KeyError" in answer.body
    assert stat(cluster.decoders, "requests") == [1]
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert errors == ["bug while serving a request"]
    caplog.clear()
