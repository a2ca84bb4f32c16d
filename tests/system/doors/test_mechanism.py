"""Workers hear each other through a real store, through a supervisor's hub, or through both."""

import asyncio
import contextlib
import socket

import pytest

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.hub import Hub, ToHub
from pd_proxy.doors.letters import Letters, encoded
from pd_proxy.doors.messages import (
    EVERYONE,
    Envelope,
    Item,
    Letter,
    Signer,
    Snapshot,
    Worker,
    new_door_id,
)
from pd_proxy.doors.parts import Call, Part, Topic
from pd_proxy.doors.store import Store
from pd_proxy.doors.touch import Touch
from proxy_core.tasks import running
from registry import clock
from tests.support.doors import Wire, running_store
from tests.support.waiting import until

KEY = b"k" * 32
NEWS, WORDS = Topic("news", str), Call("words", str, dict[str, str])


class Word(Part[str]):
    name, schema = "word", str

    def __init__(self, doors):
        self.doors, self.own, self.heard, self.gone, self.news = doors, "", {}, {}, []
        doors.add(self)
        doors.listen(NEWS, lambda _, event: self.news.append(event))
        doors.answer(WORDS, self.answer)

    async def answer(self, worker, question):
        return self.heard

    def say(self, now):
        return self.own

    def hear(self, worker, said, now):
        self.heard[worker.id] = said

    def forget(self, worker, has_left, now):
        self.gone[worker.id] = self.heard.pop(worker.id), has_left

    @property
    def id(self):
        return self.doors.me.id

    def is_now(self, touch):
        return until(lambda: self.doors.touch(clock.now()) is touch)


class Service(contextlib.AsyncExitStack):
    async def lone(self, url, key=KEY):
        door_id, signer = new_door_id(), Signer(key)
        return await self.worker(door_id, Store(url, signer, door_id), signer)

    async def hub(self, url=None):
        door_id, signer = new_door_id(), Signer(KEY)
        store = Store(url, signer, door_id) if url else None
        hub = Hub(door_id, signer, store)
        if store:
            await self.background(store.run(hub))

        async def add_worker():
            ours, theirs = socket.socketpair()
            await self.background(hub.serve(ours))
            word = await self.worker(door_id, ToHub(theirs), signer)
            word.socket = theirs
            return word

        return add_worker

    async def worker(self, door_id, carrier, signer):
        word = Word(Doors(Worker.new(door_id, door_id), signer, carrier))
        word.stopping = asyncio.Event()

        async def live():
            async with word.doors.running():
                await word.stopping.wait()

        await self.background(live())
        return word

    async def background(self, work):
        await self.enter_async_context(running(work))
        await asyncio.sleep(0)


async def all_hear_each_other(*words):
    await until(lambda: all(len(one.heard) == len(words) - 1 for one in words))
    for one in words:
        await one.is_now(Touch.CURRENT)


@pytest.mark.parametrize("way", ["store", "hub", "both"])
async def test_a_call_reaches_all_after_the_callers_snapshot(store, way):
    async with Service() as service:
        add_worker = await service.hub(store.url if way == "both" else None)
        a, b = [await (service.lone(store.url) if way == "store" else add_worker()) for _ in "ab"]
        c = await (add_worker() if way == "hub" else service.lone(store.url))
        await all_hear_each_other(a, b, c)
        a.own = "new"
        a.doors.send(NEWS, "for all")
        a.doors.send(NEWS, "for c", to=c.id)
        answers = await a.doors.ask(WORDS, "")
        assert {w.id: heard[a.id] for w, heard in answers.by_worker.items()} == {
            b.id: "new",
            c.id: "new",
        }
        assert (answers.silent, answers.is_complete) == ([], True)
        assert (a.news, b.news, c.news) == ([], ["for all"], ["for all", "for c"])


async def test_the_last_snapshot_outlasts_its_worker_until_another_has_heard_it(store):
    async with Service() as service:
        first = await service.lone(store.url)
        await first.is_now(Touch.CURRENT)
        first.own = "last words"
        first.stopping.set()
        await until(lambda: b"last words" in b"".join(store.contents().values()))
        second = await service.lone(store.url)
        await second.is_now(Touch.CURRENT)
        assert second.gone == {first.id: ("last words", True)}
        await until(lambda: b"last words" not in b"".join(store.contents().values()))


async def test_siblings_go_on_together_while_the_store_is_away_and_forget_no_one(store):
    async with Service() as service:
        add_worker = await service.hub(store.url)
        a, b, far = await add_worker(), await add_worker(), await service.lone(store.url)
        await all_hear_each_other(a, b, far)
        store.stop()
        await a.is_now(Touch.CUT_OFF)
        assert str(store.port) in a.doors.why_out_of_touch(clock.now())
        late = await add_worker()
        await late.is_now(Touch.CUT_OFF)
        assert late.heard.keys() == {a.id, b.id, far.id}
        answers = await a.doors.ask(WORDS, "")
        assert {one.id for one in answers.by_worker} == {b.id, late.id}
        assert (answers.silent, answers.is_complete) == ([far.doors.me], False)
        await store.start()
        await all_hear_each_other(a, b, late, far)
        assert not (a.gone)
        assert not (far.gone)


async def test_a_supervisor_tells_every_door_of_a_workers_death(store):
    async with Service() as service:
        add_worker = await service.hub(store.url)
        a, b, far = await add_worker(), await add_worker(), await service.lone(store.url)
        await all_hear_each_other(a, b, far)
        a.socket.shutdown(socket.SHUT_RDWR)
        await until(lambda: b.gone == far.gone == {a.id: ("", False)})
        assert not far.doors.lost(clock.now())


async def test_a_door_that_is_cut_off_knows_so_before_it_is_lost_and_then_comes_back(store):
    async with Wire(store) as wire, Service() as service:
        near, far = await service.lone(store.url), await service.lone(wire.flags[1])
        await all_hear_each_other(near, far)
        wire.cut()
        await far.is_now(Touch.CUT_OFF)
        assert not near.gone
        answers = await near.doors.ask(WORDS, "", within=30)
        assert (answers.silent, list(near.doors.lost(clock.now()))) == ([], [far.doors.me])
        wire.mend()
        await all_hear_each_other(near, far)
        assert not (far.gone)
        assert not (near.doors.lost(clock.now()))


async def test_a_question_that_is_asked_again_gets_its_answer_again_and_is_carried_out_once():
    asker, letters, carried_out = Worker("a", "door"), Letters(lambda: None), []

    async def answer(_, question):
        carried_out.append(question)
        return {}

    letters.answer(WORDS, answer)
    question = Letters(lambda: None).open_call(WORDS, "reload").item
    for _ in range(2):
        letters.deliver(asker, [question, question])
        outbox = await until(letters.take_outbox)
        assert {item.call for item in outbox[asker.id]} == {question.call}
    assert carried_out == ["reload"]


async def test_a_door_that_starts_at_an_empty_store_waits_for_those_that_are_late_to_return():
    async with running_store() as store, Wire(store) as wire, Service() as service:
        old = await service.lone(wire.flags[1])
        await old.is_now(Touch.CURRENT)
        wire.cut()
        await old.is_now(Touch.CUT_OFF)
        store.empty()
        store.client.config_resetstat()
        new = await service.lone(store.url)
        await until(lambda: "cmdstat_hgetall" in store.client.info("commandstats"))
        wire.mend()
        await new.is_now(Touch.CURRENT)
        assert old.id in new.heard


async def test_a_letter_cannot_be_replayed_once_its_sender_has_been_replaced(store):
    signer, killed = Signer(KEY), Worker.new(new_door_id(), "door")

    def publish(worker, number, content):
        envelope = Envelope(worker.id, number, EVERYONE, content)
        store.client.publish("lockstep:0:", signer.sign(envelope))

    def publish_news(worker, text):
        publish(worker, 1, Snapshot(worker, {"word": encoded("")}))
        publish(worker, 2, Letter([Item(NEWS.name, encoded(text))]))

    async with Service() as service:
        word = await service.lone(store.url)
        await word.is_now(Touch.CURRENT)
        publish_news(killed, "once")
        await until(lambda: word.gone, 20)
        publish_news(Worker.new(new_door_id(), "door"), "replaced")
        await until(lambda: "cmdstat_hdel" in store.client.info("commandstats"))
        publish_news(killed, "once")
        publish_news(Worker.new(new_door_id(), "another"), "last")
        await until(lambda: "last" in word.news)
        assert word.news == ["once", "replaced", "last"]


async def test_messages_without_the_key_are_counted_and_change_nothing(store):
    async with Service() as service:
        ours, theirs = await service.lone(store.url), await service.lone(store.url, b"x" * 32)
        await until(lambda: ours.doors.unreadable.counts["key"])
        store.client.publish("lockstep:0:", b"\x02 from a later release")
        await until(lambda: ours.doors.unreadable.counts["version"])
        assert not (ours.heard)
        assert not (theirs.heard)
