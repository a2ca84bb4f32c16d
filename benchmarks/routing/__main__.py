import argparse

from benchmarks.routing import decisions, processes

parser = argparse.ArgumentParser(description="What routing costs, and what it gains.")
parser.add_argument("--only", choices=["decisions", "processes"])
parser.add_argument("--requests", type=int, default=600, help="for each policy, through processes")
arguments = parser.parse_args()
if arguments.only != "processes":
    decisions.report()
if arguments.only != "decisions":
    processes.report(arguments.requests)
