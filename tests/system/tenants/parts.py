"""What the tests of tenants share. Each tenant's key is its name."""

import json

from tests.support.cluster import stat
from tests.support.replies import question
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until

HIGH, LOW = {"priority": "high"}, {"priority": "low"}


def tenants(**by_name):
    return {"tenants": {name: {"keys": [name], **keys} for name, keys in by_name.items()}}


CHAT_AND_BATCH = tenants(chat=HIGH, batch=LOW)
PREEMPT = {"preempt": True, "max-per-rank": 1} | CHAT_AND_BATCH


def key(name):
    return {"authorization": f"Bearer {name}"}


def send(pd, tenant, text="a", limit=4, stream=False, path=COMPLETIONS, headers=None, **fields):
    """Start a request in the background."""
    body = question(path, text, limit, stream) | fields
    return pd.posting(body, path, key(tenant) | (headers or {}))


async def until_queued(pd, decoder=0, prefiller=0):
    def has_them(status):
        return (status["waiting"]["decoder"], status["waiting"]["prefiller"]) == (
            decoder,
            prefiller,
        )

    return await pd.until_status(has_them)


async def suspensions(pd):
    return (await pd.status())["recovery"]["suspensions"]


async def until_tokens(engines, count):
    await until(lambda: sum(stat(engines, "tokens")) >= count)


async def log_lines(path, count):
    lines = await until(lambda: len(found := path.read_text().splitlines()) >= count and found)
    return [json.loads(line) for line in lines]
