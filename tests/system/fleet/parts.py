"""What the tests of a fleet share."""

from tests.support.replies import question, right_text
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until

ASK = question(COMPLETIONS, "a", 8)
RIGHT = [right_text("a", 8)]


async def all_up(pd, count=0):
    return await pd.until_status(
        lambda status: (
            len(status["members"]) >= count
            and all(member["state"] == "up" for member in status["members"])
        )
    )


async def until_requests(engine, count=1):
    await until(lambda: engine.routes.snapshot()["requests"] >= count)


def plain(*engines, **keys):
    """The keys of a deployment that is not disaggregated."""
    return {"connector": "none", "decode": [engine.address for engine in engines], **keys}


def split(prefiller, decoder, **keys):
    return {"prefill": [prefiller.address], "decode": [decoder.address], **keys}


def findings(status, kind):
    found = (finding for one in status["deployments"] for finding in one["findings"])
    return [finding for finding in found if finding["kind"] == kind]


def paused(engines):
    return [engine.routes.ranks[0].core.is_paused for engine in engines]


async def until_held(pd, count):
    return await pd.until_status(lambda status: status["waiting"].get("pause") == count)
