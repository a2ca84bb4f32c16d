import argparse
import functools
import sys

import uvloop

from tests.chaos.run import run

_MEMORY_GROWTH_ALLOWED = 1.1
_DESCRIPTORS_ALLOWED = 2

parser = argparse.ArgumentParser("make chaos")
parser.add_argument("--seed", type=int, default=1, help="of the requests and the faults' order")
parser.add_argument("--requests", type=int, default=5000, help="at least this many")
arguments = parser.parse_args()

result = uvloop.run(
    run(arguments.seed, arguments.requests, report=functools.partial(print, flush=True))
)
load, warm, end = result.load, result.warm, result.end
problems = load.complaints[:20]
print(f"\n{load.sent} requests, {len(result.faults)} faults, slowest {load.slowest:.1f} s")
print("outcomes:", {"wrong": 0, "lost": 0, **load.outcomes})
print("recovery:", result.recovery)
print("books: at zero")
for number, name in enumerate(("front door", "linked node", "HTTP node")):
    before, after = warm.memory[number] / 2**20, end.memory[number] / 2**20
    opened, left_open = warm.descriptors[number], end.descriptors[number]
    print(f"{name}: {before:.1f} to {after:.1f} MiB, {opened} to {left_open} descriptors")
    if after > before * _MEMORY_GROWTH_ALLOWED or left_open > opened + _DESCRIPTORS_ALLOWED:
        problems.append(f"the {name} has grown")
if result.tracebacks:
    problems.append(f"the proxies logged {result.tracebacks} tracebacks")
sys.exit("\n".join(problems) or 0)
