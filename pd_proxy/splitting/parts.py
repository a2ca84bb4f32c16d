"""Splitting a request into one request for each of its sequences. No I/O."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from proxy_core.api.prompt_list import MOST_PROMPTS
from proxy_core.api.route import Route, Sequences
from proxy_core.errors import ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.field_values import whole_number

_MOST_PARTS = MOST_PROMPTS


@dataclass(frozen=True, slots=True)
class Part:
    """The request for one sequence of a split request."""

    index: int  # of its choice in the whole reply
    of: int  # how many choices there are
    is_first_sample: bool
    body: RequestBody


def can_split(sequences: Sequences) -> bool:
    """There may still be too many of them."""
    return sequences.choices < math.inf


def split(route: Route, body: RequestBody, sequences: Sequences) -> Iterator[Part]:
    """Yield a part for each sample of each prompt. Raises a 400 at once if that cannot be done."""
    why = "this cluster takes such a request one sequence at a time"
    if field := sequences.unsplittable_field:
        raise ProxyError(400, f"{why}, and a request with this {field} cannot be split", field)
    samples = _whole_number(route.sampling(body), "n")
    samples = 1 if samples is None else samples
    if samples < 1:
        raise ProxyError(400, f"n must be at least 1, not {samples}", "n")
    if sequences.prompts > _MOST_PARTS:
        raise ProxyError(
            400, f"{why}, and the prompts are over the limit of {_MOST_PARTS}", "prompt"
        )
    if (total := sequences.prompts * samples) > _MOST_PARTS:
        raise ProxyError(400, f"{why}, and {total} are over the limit of {_MOST_PARTS}", "n")
    prompts = route.each_prompt(body)
    seeds = [_whole_number(route.sampling(one), route.seed_field) for one in prompts]

    def part(index: int) -> Part:
        prompt, sample = divmod(index, samples)
        seed, one = seeds[prompt], prompts[prompt]
        put = {} if seed is None else {route.seed_field: route.seed_of_sample(seed, sample)}
        return Part(index, total, sample == 0, route.with_sampling(one, put, ("n", "best_of")))

    return map(part, range(total))


def _whole_number(body: RequestBody, name: str) -> int | None:
    try:
        return whole_number(body, name)
    except ValueError:
        raise ProxyError(400, f"{name} must be a whole number", name) from None
