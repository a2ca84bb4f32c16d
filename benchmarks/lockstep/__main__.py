import argparse

import uvloop

from benchmarks.lockstep import lone_request, wake_up

_GROUPS = [
    ("token", 1, 1),
    ("token", 1, 4),
    ("token", 1, 16),
    ("token", 4, 4),
    ("hold", 1, 16),
    ("hold", 4, 4),
]
_WAKE_UPS = [(3, 0), (3, 1), (3, 100), (15, 1), (15, 100)]


def main() -> None:
    parser = argparse.ArgumentParser(description="What step sync costs.")
    parser.add_argument("--only", choices=["lone_request", "wake_up"])
    parser.add_argument("--tokens", type=int, default=200, help="in each request")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300, help="for each wake-up figure")
    arguments = parser.parse_args()
    if arguments.only != "wake_up":
        print(f"Simulated ranks, 20 ms steps, {arguments.tokens} tokens; medians (and range).\n")
        print(lone_request.HEAD)
        for group in _GROUPS:
            case = lone_request.Case(*group)
            print(uvloop.run(lone_request.measure(case, arguments.tokens, arguments.rounds)))
    if arguments.only != "lone_request":
        print(f"\nFrom an announcement to its idle requests, p50 / p99.\n\n{wake_up.HEAD}")
        for load in _WAKE_UPS:
            print(uvloop.run(wake_up.measure(wake_up.Case(*load), arguments.steps)))


main()
