"""Matching the KV that expired on the prefillers with what each front door has counted."""

from collections import Counter


def uncounted(lives, life_of, expired):
    """List the processes that let more KV expire than they counted as stranded.

    `lives` gives the last /status of each, and `life_of` the one that took each request. `expired`
    counts the leases that ran out by their request's number, or under "" for a door's own probes.

    A killed process can count nothing more. So it is excused for the requests that it had open,
    and for as many other leases as it still reported as held.
    """
    spare = Counter(
        {
            life: status["recovery"]["kv_stranded"] + life.is_killed * status["kv_leases"]
            for life, status in lives.items()
        }
    )
    for tag, count in expired.items():
        if tag and int(tag) not in ((life := life_of[int(tag)]).unreported or ()):
            spare[life] -= count
    problems = [
        f"{-count} more KV leases ran out than {life.name} has counted"
        for life, count in spare.items()
        if count < 0
    ]
    if (rest := expired[""] - (+spare).total()) > 0:
        problems.append(f"{rest} KV leases of probes ran out, which no front door has counted")
    return problems
