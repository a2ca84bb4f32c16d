"""What the tests of a fleet share."""

from tests.support.waiting import until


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
