import argparse
import itertools

import uvloop

from benchmarks.lockstep import lone_request, wake_up

_WAKE_UPS = [(3, 0), (3, 1), (3, 100), (15, 1), (15, 100)]


def main() -> None:
    parser = argparse.ArgumentParser(description="What step sync costs.")
    parser.add_argument("--only", choices=["lone_request", "wake_up"])
    parser.add_argument("--step-ms", type=int, nargs="+", default=[20, 5])
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 4], choices=[1, 2, 4, 8])
    parser.add_argument("--tokens", type=int, default=200, help="in each request")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300, help="for each wake-up figure")
    arguments = parser.parse_args()
    if arguments.only != "wake_up":
        tokens, ranks = arguments.tokens, lone_request.RANKS
        print(f"A lone request of {tokens} tokens in {ranks} simulated ranks: its time for a step,")
        print(f"over that with dummy steps. Medians (and range).\n\n{lone_request.HEAD}")
        for shape in itertools.product(arguments.step_ms, arguments.nodes):
            measuring = lone_request.measure(lone_request.Case(*shape), tokens, arguments.rounds)
            print(uvloop.run(measuring), flush=True)
    if arguments.only != "lone_request":
        print(f"\nFrom an announcement to its idle requests, p50 / p99.\n\n{wake_up.HEAD}")
        for load in _WAKE_UPS:
            print(uvloop.run(wake_up.measure(wake_up.Case(*load), arguments.steps)))


main()
