"""Reloads the pod's PD proxy whenever the kubelet replaces its config file or a key file.

Usage: reloader.py FILE PORT

It calls /reload, because a signal would need a shared process namespace and would get no answer.
"""

import http.client
import os
import signal
import sys
import time
from contextlib import closing

POLL_SECONDS = 0.5
APPLIED, REFUSED = 200, 400


def reload(port: int, key: str) -> tuple[int | None, str]:
    """Return the status of the proxy's answer, if there is one, and a line for the log."""
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", "/reload", headers={"Authorization": f"Bearer {key}"})
            reply = connection.getresponse()
            return reply.status, f"{reply.status} {reply.read().decode(errors='replace').strip()}"
    except (OSError, http.client.HTTPException) as error:
        return None, f"no answer: {error}"


def watch(path: str, port: int, key: str) -> None:
    # The first round always reloads, as the file may have changed since the proxy read it.
    answered = logged = None
    while True:
        # The kubelet writes each version to a new directory, and then points a link at that.
        version = os.path.realpath(path)
        if version != answered:
            status, line = reload(port, key)
            if status in (APPLIED, REFUSED):
                answered = version
            if (version, line) != logged:
                logged = version, line
                print(f"reload of {version}: {line}", flush=True)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    # A container's first process ignores a signal for which it has no handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # A Secret made from a file often ends in a newline, which a header cannot hold.
    watch(sys.argv[1], int(sys.argv[2]), os.environ["LOCKSTEP_PD_ADMIN_KEY"].strip())
