"""How many sequences an engine would run for a request, and a request for each of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy_core.api import CHAT, COMPLETIONS
from proxy_core.errors import ProxyError
from proxy_core.http.body import FALSE, NULL, RequestBody
from proxy_core.http.field_values import whole_number

_MOST_PARTS = 1024
_ONE = msgspec.Raw(b"1")
_SLICE = 4096
# Unlike a list, this stops the parser at the first item too many.
_ITEMS = msgspec.json.Decoder(
    msgspec.defstruct(
        "_Items",
        [(f"item{index}", msgspec.Raw, msgspec.Raw()) for index in range(_MOST_PARTS)],
        array_like=True,
        forbid_unknown_fields=True,
    )
)


@dataclass(frozen=True, slots=True)
class Sequences:
    prompts: int = 1  # counted up to one more than can be split
    one_sample: bool = True
    # The field, if any, that makes the engine run sequences which are not a prompt's samples.
    tangled_by: str = ""

    @classmethod
    def of(cls, path: str, body: RequestBody) -> "Sequences":
        if path not in (COMPLETIONS, CHAT):
            return cls()
        prompts = len(body.read("prompt", _prompts)) if path == COMPLETIONS else 1
        embeds = len(_prompts(body.raw("prompt_embeds")))
        tangled_by = ""
        if body.raw("use_beam_search") not in (NULL, FALSE):
            tangled_by = "use_beam_search"
        elif body.raw("best_of") not in (NULL, _ONE, body.raw("n")):
            tangled_by = "best_of"
        elif embeds and prompts + embeds > 1:
            tangled_by = "prompt_embeds"
        return cls(max(1, prompts), body.raw("n") in (NULL, _ONE), tangled_by)

    @property
    def is_one(self) -> bool:
        return self.prompts == 1 and self.one_sample and not self.tangled_by


@dataclass(frozen=True, slots=True)
class Part:
    index: int  # of its choice in the whole reply
    of: int  # how many choices there are
    is_first_sample: bool
    body: RequestBody


def split(body: RequestBody, sequences: Sequences) -> Iterator[Part]:
    """One request for each sample of each prompt. Raises a 400 at once if that cannot be done."""
    why = "this cluster's KV connector takes one sequence at a time"
    if field := sequences.tangled_by:
        raise ProxyError(400, f"{why}, and a request with this {field} cannot be split", field)
    samples, seed = _whole_number(body, "n"), _whole_number(body, "seed")
    samples = 1 if samples is None else samples
    if samples < 1:
        raise ProxyError(400, f"n must be at least 1, not {samples}", "n")
    if sequences.prompts > _MOST_PARTS:
        raise ProxyError(
            400, f"{why}, and the prompts are over the limit of {_MOST_PARTS}", "prompt"
        )
    if (total := sequences.prompts * samples) > _MOST_PARTS:
        raise ProxyError(400, f"{why}, and {total} are over the limit of {_MOST_PARTS}", "n")
    prompts = body.read("prompt", _prompts) if sequences.prompts > 1 else []

    def part(index: int) -> Part:
        prompt, sample = divmod(index, samples)
        put: dict[str, Any] = {"prompt": prompts[prompt]} if prompts else {}
        # vLLM seeds its samples in this way, and reads -1 as no seed.
        if seed not in (None, -1):
            put["seed"] = (seed or 0) + sample
        return Part(index, total, sample == 0, body.changed(put, drop=("n", "best_of")))

    return map(part, range(total))


def _prompts(field: msgspec.Raw) -> list[msgspec.Raw]:
    if field == NULL:
        return []
    if not _is_list_of_prompts(field):
        return [field]
    try:
        return list(filter(None, msgspec.structs.astuple(_ITEMS.decode(field))))
    except msgspec.ValidationError:
        return [NULL] * (_MOST_PARTS + 1)
    except RecursionError:
        # How much nesting fits depends on the depth of our stack, so the first parse may pass.
        raise ProxyError(400, "the request body's JSON is nested too deeply") from None


def _is_list_of_prompts(field: msgspec.Raw) -> bool:
    """A list that starts with a number is one prompt, in token ids."""
    text = memoryview(field)
    if text[0] == ord("["):
        # A pattern would take several times as long over a long run of white space.
        for start in range(1, len(text), _SLICE):
            if items := bytes(text[start : start + _SLICE]).lstrip():
                return items.startswith((b'"', b"["))
    return False


def _whole_number(body: RequestBody, name: str) -> int | None:
    try:
        return whole_number(body, name)
    except ValueError:
        raise ProxyError(400, f"{name} must be a whole number", name) from None
