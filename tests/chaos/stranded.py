"""Matching the KV that expired on the prefillers with what each front door has counted."""

from collections import Counter


def uncounted(lives, life_of, expired):
    """List the processes that let more KV expire than they counted as stranded.

    `lives` gives the last counts of each, and `life_of` the one that took each request. `expired`
    counts the leases that ran out by their request's id, or under "" for a door's own probes.

    A killed process can count nothing more. So it is excused for the requests that it had open,
    and for as many other leases as it still reported as held.
    """
    spare = Counter(
        {life: it["kv_stranded"] + life.unreported_leases for life, it in lives.items()}
    )
    for tag, count in expired.items():
        if tag and tag not in (life := life_of[tag]).unreported:
            spare[life] -= count
    problems = [
        f"{-count} more KV leases ran out than {life.name} has counted"
        for life, count in spare.items()
        if count < 0
    ]
    if (rest := expired[""] - (+spare).total()) > 0:
        problems.append(f"{rest} KV leases of probes ran out, which no front door has counted")
    return problems
