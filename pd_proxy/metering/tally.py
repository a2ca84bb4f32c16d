"""Working out how many tokens one request has used. No I/O.

The engines' own `usage` is exact. It comes at the end, so for a reply that was cut short we use
what we have seen on the way, and flag each figure that no engine has counted.
"""

from collections.abc import Sequence

from pd_proxy.request.work import Work
from pd_proxy.tenancy.counts import NOTHING, Count, Counts
from proxy_core.api.events import Usage
from proxy_core.api.route import Route, count_in


def has_output(all_work: Sequence[Work]) -> bool:
    """Say whether the client has been sent some."""
    return any(work.legs_shown for work in all_work)


def tally(route: Route, all_work: Sequence[Work], said: Usage, is_whole: bool) -> Counts:
    """`said` is the usage in the reply, as far as that has come."""
    begun = [work for work in all_work if work.is_begun]
    seen = list(map(_seen, begun))
    prompt, cached, completion = seen[0] if len(seen) == 1 else _sum(seen)
    if tokens := route.prompt_tokens(said):
        prompt = Count(tokens, True)
    # The last leg of a resumed stream knows only about its own, longer prompt.
    is_cached_unknown = any(one.legs_shown > 1 and one.cached_tokens is None for one in begun)
    if (hits := route.cached_tokens(said)) is not None and not is_cached_unknown:
        cached = Count(hits, True)
    if is_whole and (made := count_in(said, route.completion_tokens_key)) is not None:
        completion = Count(made, True)
    return Counts(prompt, cached, completion)


def _seen(work: Work) -> Counts:
    prompt = Count(work.prompt_tokens, work.is_prompt_counted)
    completion = Count(work.output_tokens or 0, work.output_tokens is None)
    if work.transcript and (ids := work.transcript.token_counts()):
        prompt, completion = Count(ids[0], True), Count(ids[1], True)
    if not work.pays_for_prompt:
        return NOTHING._replace(completion_tokens=completion)
    return Counts(
        prompt, Count(work.cached_tokens or 0, work.cached_tokens is not None), completion
    )


def _sum(parts: list[Counts]) -> Counts:
    """Add up the parts of a split request. Some may not have begun, so nothing is sure."""
    if not parts:
        return NOTHING
    prompt, cached, completion = (
        Count(sum(one.tokens for one in column), all(one.is_exact for one in column))
        for column in zip(*parts, strict=True)
    )
    return Counts(Count(prompt.tokens, False), Count(cached.tokens, False), completion)
