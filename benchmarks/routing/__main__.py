import argparse

from benchmarks.routing import agents, decisions, documents, processes, token_ids

_PARTS = ["decisions", "documents", "token_ids", "processes", "agents"]

parser = argparse.ArgumentParser(description="What routing costs, and what it gains.")
parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
parser.add_argument("--requests", type=int, default=600, help="for each policy, through processes")
arguments = parser.parse_args()
if "decisions" in arguments.only:
    decisions.report()
if "documents" in arguments.only:
    documents.report()
if "token_ids" in arguments.only:
    token_ids.report()
if "processes" in arguments.only:
    processes.report(arguments.requests)
if "agents" in arguments.only:
    agents.report()
