"""What priorities, weights and pre-emption gain, and what they cost. This needs Linux."""

import argparse

import uvloop

from benchmarks.tenants import admission, cpu, moving, sharing
from benchmarks.tenants.crowd import report as crowd
from proxy_core.server.process import raise_open_file_limit

PARTS = {
    "crowd": lambda: crowd.report(flags),
    "weights": sharing.weights,
    "moving": moving.report,
    "admission": admission.report,
    "cpu": cpu.report,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--only",
    nargs="+",
    choices=PARTS,
    default=[name for name in PARTS if name != "moving"],
    help="the parts to run; by default all but `moving`, which alone takes six minutes",
)
crowd.add_flags(parser)
flags: argparse.Namespace = parser.parse_args()
raise_open_file_limit()
for name in flags.only:
    uvloop.run(PARTS[name]())
