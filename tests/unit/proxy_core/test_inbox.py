import asyncio

from proxy_core.server.inbox import Inbox


async def test_a_listener_gets_the_early_messages_first_and_none_after_the_close():
    inbox, heard = Inbox(), []
    messages = [{"type": "http.request", "body": bytes([number])} for number in range(3)]
    await inbox.put(messages[0])
    inbox.listen(heard.append)
    await inbox.put(messages[1])
    inbox.close()
    await inbox.put(messages[2])
    assert heard == messages[:2]


async def test_an_upload_in_tiny_pieces_lets_other_tasks_run():
    inbox, heard, heard_by_then = Inbox(), [], []
    inbox.listen(heard.append)
    asyncio.get_running_loop().call_soon(lambda: heard_by_then.append(len(heard)))
    for _ in range(100):
        await inbox.put({"type": "http.request"})
    assert heard_by_then == [10]
