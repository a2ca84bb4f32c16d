"""`prefix` against one pooled cache, on questions about more documents than the caches hold."""

import itertools
import random
from typing import NamedTuple

from lockstep_cli.replay import prefill
from lockstep_cli.replay.prefill import Prefillers
from lockstep_cli.replay.prompts import turns_of
from lockstep_cli.replay.trace import Request
from pd_proxy.scheduling.prefix import Prefix
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from proxy_core.scheduling.simple import RoundRobin

_REQUESTS, _BLOCK_TOKENS, _SYSTEM_PROMPT = 6000, 512, range(2)
_PREFILLERS = Prefillers(8, 1_024_000, 50_000)
_POOLED = Prefillers(1, _PREFILLERS.count * _PREFILLERS.cache_tokens, 50_000)
_BURST_GAP = 0.05


class _Library(NamedTuple):
    documents: int
    tokens: tuple[int, int]  # the least and the most, in thousands
    skew: float  # of their popularity, as the exponent of Zipf's law
    rate: float
    burst: int = 1  # questions about one document that come together


_LIBRARIES = (
    _Library(600, (20, 100), 1, 8),
    _Library(600, (20, 100), 1, 14),
    _Library(200, (30, 70), 0, 20),
    _Library(1000, (8, 32), 0.6, 16),
    _Library(1000, (8, 32), 0.6, 60, burst=16),
    _Library(400, (20, 100), 0.8, 24, burst=8),
    _Library(60, (150, 400), 0.5, 2),
)


def report() -> None:
    print(
        "\n| Documents | Thousands of tokens | Skew | Requests a second | In bursts of "
        "| One pooled cache hits | `prefix`, as a share of that |\n" + "|---" * 7 + "|"
    )
    for library in _LIBRARIES:
        [turns] = turns_of([_questions(library)], _BLOCK_TOKENS)
        pooled = prefill.run(turns, _POOLED, RoundRobin(), lambda: None).hit_rate
        ours = prefill.run(turns, _PREFILLERS, Prefix(PrefixIndex()), lambda: None).hit_rate
        documents, (least, most), skew, rate, burst = library
        cells = documents, f"{least} to {most}", skew, rate, burst, f"{pooled:.1%}"
        print("|", " | ".join(map(str, cells)), f"| {ours / pooled:.1%} |", flush=True)


def _questions(library: _Library) -> list[Request]:
    draw, unused, now, requests = random.Random(0), _SYSTEM_PROMPT.stop, 0.0, []

    def new_text(tokens: int) -> range:
        nonlocal unused
        return range(unused, unused := unused + tokens // _BLOCK_TOKENS)

    documents = [new_text(1000 * draw.randint(*library.tokens)) for _ in range(library.documents)]
    weights = list(itertools.accumulate(n**-library.skew for n in range(1, len(documents) + 1)))
    for document in draw.choices(documents, cum_weights=weights, k=_REQUESTS // library.burst):
        now += draw.expovariate(library.rate / library.burst)
        for number in range(library.burst):
            blocks = [_SYSTEM_PROMPT, document, new_text(draw.randint(512, 2000))]
            tokens = _BLOCK_TOKENS * sum(map(len, blocks))
            requests.append(Request(now + number * _BURST_GAP, tokens, 1, blocks))
    return sorted(requests, key=lambda request: request.arrival)
