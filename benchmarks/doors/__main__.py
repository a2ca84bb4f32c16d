"""What it costs for several workers and front doors to act as one. This needs Linux."""

import argparse

import uvloop

from benchmarks.doors import hearing, workers
from proxy_core.server.process import raise_open_file_limit

PARTS = {
    "workers": lambda: workers.report(flags),
    "hearing": lambda: hearing.report(flags),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
workers.add_flags(parser)
hearing.add_flags(parser)
flags: argparse.Namespace = parser.parse_args()
raise_open_file_limit()
for name in flags.only:
    uvloop.run(PARTS[name]())
