"""The load of other workers on each rank."""

import random

from pd_proxy.shared_state.load_sums import LoadSums


def test_the_sums_are_those_of_each_workers_latest_snapshot():
    draw, ranks, latest = random.Random(0), {}, {}
    sums = LoadSums(ranks.__setitem__)
    for _ in range(500):
        said = {rank: (1, draw.randint(1, 2), draw.randrange(99)) for rank in "abc"}
        said = {rank: said[rank] for rank in draw.sample("abc", draw.randint(0, 3))}
        latest[worker := draw.choice("wxyz")] = said
        sums.hear(worker, said)
        fields = 2  # tokens may lag
        if draw.random() < 0.3:
            sums.pass_on_tokens()
            fields = 3
        for rank in "abc":
            loads = [one[rank] for one in latest.values() if rank in one]
            true = tuple(sum(load[field] for load in loads) for field in range(fields))
            assert ranks.get(rank, (0, 0, 0))[:fields] == true
