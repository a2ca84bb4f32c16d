"""What priorities, weights and pre-emption gain, and what they cost. This needs Linux."""

import argparse

import uvloop

from benchmarks.tenants import admission, cpu, sharing
from proxy_core.server.process import raise_open_file_limit

PARTS = {
    "chats": sharing.chats,
    "weights": sharing.weights,
    "admission": admission.report,
    "cpu": cpu.report,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
raise_open_file_limit()
for name in parser.parse_args().only:
    uvloop.run(PARTS[name]())
