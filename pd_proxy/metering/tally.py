"""Working out how many tokens one request has used. No I/O.

The engines' own `usage` is exact. It comes at the end, so for a reply that was cut short we use
what we have seen on the way, and flag each figure that no engine has counted.
"""

from pd_proxy.request.context import RequestContext
from pd_proxy.request.work import Work
from pd_proxy.tenancy.counts import NOTHING, Count, Counts
from proxy_core.api.events import Usage
from proxy_core.api.route import Route, count_in


def has_output(request: RequestContext) -> bool:
    """Say whether the client has been sent some."""
    return any(work.legs_shown for work in request.all_work)


def has_counted_prompt(request: RequestContext) -> bool:
    """Say whether an engine has got as far as to compute it."""
    return any(one.is_begun and one.usage and one.usage.is_counted for one in request.all_work)


def tally(request: RequestContext, said: Usage, is_whole: bool) -> Counts:
    """`said` is the usage in the reply, as far as that has come."""
    route, prompt, cached, made = request.prompt.route, 0, None, None
    # Until its end, a stream gives the usage of one prompt at a time.
    if said and (is_whole or request.sequences.prompts == 1):
        prompt, cached = route.prompt_tokens(said), route.cached_tokens(said)
        made = count_in(said, route.completion_tokens_key) if is_whole else None
        if not prompt and route.streams_ids and not request.prompt.has_media:
            prompt = request.prompt.id_count
    begun = [work for work in request.all_work if work.is_begun]
    for work in begun:
        # The last leg of a resumed stream knows only about its own, longer prompt.
        if work.legs_shown > 1 and not _cached(work).is_exact:
            cached = None
    if prompt and made is not None and len(begun) == 1:
        hits = _cached(begun[0]) if cached is None else Count(cached, True)
        return Counts(Count(prompt, True), hits, Count(made, True))
    seen = _seen(route, begun[0]) if len(begun) == 1 else _seen_of_parts(route, begun)
    if not is_whole and any(work.has_lost_attempt for work in request.all_work):
        # No one pays for that attempt, but the engines have counted it.
        seen = Counts(*(Count(one.tokens, False) for one in seen))
    if not said:
        return seen
    return Counts(
        Count(prompt, True) if prompt else seen.prompt_tokens,
        seen.cached_tokens if cached is None else Count(cached, True),
        seen.completion_tokens if made is None else Count(made, True),
    )


def _seen(route: Route, work: Work) -> Counts:
    if not (usage := work.usage):
        return Counts(Count(work.estimated_prompt, False), Count(0, False), Count(0, True))
    if work.transcript and (ids := work.transcript.token_counts()):
        # The engine may have made more tokens than had reached us.
        return Counts(Count(ids[0], True), _cached(work), Count(ids[1], False))
    if usage.final and (made := count_in(usage.final, route.completion_tokens_key)) is not None:
        completion = Count(made, True)
    else:
        completion = Count(work.output_tokens or 0, work.output_tokens is None)
    return Counts(Count(usage.tokens, usage.is_counted), _cached(work), completion)


def _cached(work: Work) -> Count:
    tokens = work.usage.cached_tokens if work.usage else None
    return Count(tokens or 0, tokens is not None)


def _seen_of_parts(route: Route, parts: list[Work]) -> Counts:
    """Add up the parts of a split request. Others may not have begun, so the prompt is not sure."""
    if not parts:
        return NOTHING
    seen = {work: _seen(route, work) for work in parts}
    # The first sample may have been sent back to the queue.
    prompts = [seen[work] for work in parts if work.pays_for_prompt] or [seen[parts[0]]]
    made = [one.completion_tokens for one in seen.values()]
    return Counts(
        Count(sum(one.prompt_tokens.tokens for one in prompts), False),
        Count(sum(one.cached_tokens.tokens for one in prompts), False),
        Count(sum(one.tokens for one in made), all(one.is_exact for one in made)),
    )
