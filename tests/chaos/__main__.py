"""The command behind `make chaos`. It prints a report, and fails if it found a problem."""

import argparse
import functools
import sys

import uvloop

from tests.chaos.fleet import DOORS, WORKERS
from tests.chaos.load import SHED
from tests.chaos.run import run
from tests.support.doors import SERVER

_MEMORY_GROWTH_ALLOWED = 1.1
_DESCRIPTORS_ALLOWED = 2

parser = argparse.ArgumentParser("make chaos")
parser.add_argument(
    "--seed", type=int, default=1, help="determines the requests and the order of the faults"
)
parser.add_argument("--requests", type=int, default=50_000, help="send at least this many requests")
parser.add_argument(
    "--only",
    action="append",
    type=lambda text: tuple(text.split(": ")),
    metavar="'KIND: TARGET'",
    help="inject only this fault, spelled as a run prints it; may be given more than once",
)
parser.add_argument("--keep-logs", metavar="DIR", help="copy every process's log into DIR")
parser.add_argument("--no-tenants", action="store_true", help="run without tenants or --preempt")
parser.add_argument("--no-store", action="store_true", help="run two doors that share nothing")
arguments = parser.parse_args()
if not (SERVER or arguments.no_store):
    parser.error("install valkey-server or redis-server, or give --no-store")

report = functools.partial(print, flush=True)
result = uvloop.run(
    run(
        arguments.seed,
        arguments.requests,
        arguments.only,
        report,
        arguments.keep_logs,
        not arguments.no_tenants,
        not arguments.no_store,
    )
)
load, warm, end, kv = result.load, result.warm, result.end, result.kv
problems = [*result.problems[:3], *result.problems[3:][-10:]]
if shed := load.outcomes[SHED]:
    problems.append(f"{shed} requests were refused for want of CPU; is the machine busy?")
print(f"\n{load.sent} requests, slowest {load.slowest:.1f} s")
print(f"{len(result.faults)} faults, of which {result.overlaps} began during another")
print("outcomes:", {"wrong": 0, "lost": 0, **load.outcomes})
print("streams by kind, each with those that ended in a clear error:")
for kind, count in sorted(load.streams.items()):
    print(f"  {kind}: {count}, {load.errors[kind]}")
print("recovery:", dict(result.recovery))
print("prompts that decoders computed:", {k: n for k, n in result.local_prefills.items() if n})
print(
    f"KV: {kv['kv_expired']} expired on the prefillers, {kv['kv_invalid_reads']} read too late; "
    f"{result.recovery['kv_stranded']} counted as stranded by the front doors"
)
print("books:", f"not at zero on {result.still_holding}" if result.still_holding else "at zero")
for name, figure in result.figures.items():
    print(f"{name}: {figure}")
for name in warm.memory if warm else ():
    first, before, after = (one.memory[name] / 2**20 for one in (warm, result.settled, end))
    opened, left_open = max(warm.descriptors[name]), min(end.descriptors[name])
    memory = f"{first:.1f} to {before:.1f} to {after:.1f} MiB"
    print(f"{name}: {memory}, {opened} to {left_open} descriptors")
    allowed = opened + _DESCRIPTORS_ALLOWED * (WORKERS if name == DOORS[-1] else 1)
    if after > before * _MEMORY_GROWTH_ALLOWED or left_open > allowed:
        problems.append(f"{name} has grown")
sys.exit("\n".join(problems) or 0)
