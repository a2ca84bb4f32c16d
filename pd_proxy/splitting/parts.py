"""Splitting a request into one request for each of its sequences. No I/O."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from proxy_core.api.prompt_list import MOST_PROMPTS, prompts_in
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
    sampling = route.sampling(body)
    samples, seed = _whole_number(sampling, "n"), _whole_number(sampling, "seed")
    samples = 1 if samples is None else samples
    if samples < 1:
        raise ProxyError(400, f"n must be at least 1, not {samples}", "n")
    if sequences.prompts > _MOST_PARTS:
        raise ProxyError(
            400, f"{why}, and the prompts are over the limit of {_MOST_PARTS}", "prompt"
        )
    if (total := sequences.prompts * samples) > _MOST_PARTS:
        raise ProxyError(400, f"{why}, and {total} are over the limit of {_MOST_PARTS}", "n")
    prompts = body.read("prompt", prompts_in) if sequences.prompts > 1 else []

    def part(index: int) -> Part:
        prompt, sample = divmod(index, samples)
        one = body.changed({"prompt": prompts[prompt]}) if prompts else body
        put: dict[str, Any] = {}
        # vLLM seeds its samples in this way, and reads -1 as no seed.
        if seed not in (None, -1):
            put["seed"] = (seed or 0) + sample
        return Part(index, total, sample == 0, route.with_sampling(one, put, ("n", "best_of")))

    return map(part, range(total))


def _whole_number(body: RequestBody, name: str) -> int | None:
    try:
        return whole_number(body, name)
    except ValueError:
        raise ProxyError(400, f"{name} must be a whole number", name) from None
