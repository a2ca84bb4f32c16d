"""The requests of /generate, SGLang's own route, to which RL frameworks send token ids."""

import math
from collections.abc import Sequence

import msgspec

from proxy_core.api.events import Usage
from proxy_core.api.media import TEXT_BYTES_FOR_A_FILE
from proxy_core.api.native_results import Result
from proxy_core.api.nested import SAMPLING, NestedRoute
from proxy_core.api.prompt_list import MOST_PROMPTS, has_token_ids, prompts_in
from proxy_core.api.route import ONE_SEQUENCE, Route, Sequences, count_in
from proxy_core.errors import ProxyError
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.decoding import decode, decode_or_none
from proxy_core.http.field_values import positive_number

_ADAPTER = "lora_path"
_MEDIA = ("image_data", "video_data", "audio_data")
# Beside a list of prompts, a list in one of these has an item for each prompt.
_FOR_EACH = (
    *("text", "input_ids", SAMPLING, *_MEDIA, "cache_salt", "extra_key", "bidir_prefix_len"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "return_hidden_states"),
    *("return_sampling_mask", "sampling_logprobs_mode", "custom_logit_processor"),
)
# One prompt's value is a list here, so that takes a list of lists.
_LIST_FOR_EACH = ("token_ids_logprob", "multi_item_delimiter_indices", "token_indices_to_pool")
_UNSPLITTABLE = ("modalities", "decision_layout", "positional_embed_overrides")
_ANY_START = (b"",)
_SEED_STRIDE, _HALF_OF_SEEDS = 0x9E3779B97F4A7C15, 2**63
_NAMES = msgspec.json.Decoder(str | list[str | None] | None)
_FILES = msgspec.json.Decoder(str | list[str | list[str | None] | None] | None)


class Native(NestedRoute):
    """Its prompt is `text` or `input_ids`. A list of them is answered with a list."""

    ids_field = "input_ids"
    prompt_fields = (ids_field, "text")
    media_fields = _MEDIA
    truncation_field = ""
    limit_fields, default_limit = ("max_new_tokens",), 128
    minimum_field, seed_field = "min_new_tokens", "sampling_seed"
    streams_ids = opens_with_usage = True
    payload = Result  # type: ignore[assignment]

    def refuse_unsupported(self, body: RequestBody) -> None:
        if body.raw("input_embeds") != NULL:
            why = "`input_embeds` is not supported: send `input_ids` or `text`"
            raise ProxyError(400, why, "input_embeds")
        if (body.raw("text") == NULL) == (body.raw(self.ids_field) == NULL):
            raise ProxyError(400, "send either `input_ids` or `text`", self.ids_field)
        if not self._is_batch(body):
            self._check_one(body)

    def with_model(self, body: RequestBody) -> RequestBody:
        if _ADAPTER not in body.fields:
            return body
        try:
            names = decode(_NAMES, body.raw(_ADAPTER))
            [name] = set(names) if isinstance(names, list) else [names]
        except ValueError:
            why = f"`{_ADAPTER}` must name one adapter: send a request for each"
            raise ProxyError(400, why, _ADAPTER) from None
        return body.changed({"model": name} if name else {}, drop=[_ADAPTER])

    def sampling(self, body: RequestBody) -> RequestBody:
        """Of a list, return the first. All must have the same `n`."""
        if _starts_with(body.raw(SAMPLING), b"["):
            body = body.changed({SAMPLING: body.read(SAMPLING, _items)[0]})
        return super().sampling(body)

    def sequences(self, body: RequestBody) -> Sequences:
        sampling = self.sampling(body)
        samples = 1 if sampling.raw("n") == NULL else positive_number(sampling, "n")
        if samples == 1 and not self._is_batch(body):
            return ONE_SEQUENCE
        prompts = self.count_prompts(body)
        count = prompts * min(max(1, samples), MOST_PROMPTS)
        return Sequences(prompts, samples or math.inf, count=count, must_be_split=True)

    def count_prompts(self, body: RequestBody) -> int:
        return len(body.read(self._prompt_field(body), prompts_in))

    def each_prompt(self, body: RequestBody) -> Sequence[RequestBody]:
        if not self._is_batch(body):
            return [body]
        for name in _UNSPLITTABLE:
            if body.raw(name) != NULL:
                raise ProxyError(400, f"a list of prompts cannot have `{name}`", name)
        count = self.count_prompts(body)
        lists = {name: _items(body.raw(name)) for name in _FOR_EACH}
        lists |= {name: prompts_in(body.raw(name), (b"[", b"n")) for name in _LIST_FOR_EACH}
        lists = {k: items for k, items in lists.items() if items and items[0] is not body.raw(k)}
        for name, items in lists.items():
            if len(items) != count:
                raise ProxyError(400, f"`{name}` must have one item for each prompt", name)
        bodies = [body.changed({k: v[at] for k, v in lists.items()}) for at in range(count)]
        for one in bodies:
            self.refuse_unsupported(one)
            if self._is_batch(one):
                raise ProxyError(400, "the prompts are nested too deeply", self._prompt_field(one))
        if len({positive_number(self.sampling(one), "n") or 1 for one in bodies}) > 1:
            raise ProxyError(400, "`n` must be the same for all prompts", SAMPLING)
        return bodies

    def seed_of_sample(self, seed: int, sample: int) -> int:
        return (seed + sample * _SEED_STRIDE + _HALF_OF_SEEDS) % 2**64 - _HALF_OF_SEEDS

    def size_as_text(self, body: RequestBody) -> int:
        kinds_of_media = sum(body.raw(name) != NULL for name in _MEDIA)
        return super().size_as_text(body) + kinds_of_media * TEXT_BYTES_FOR_A_FILE

    def prompt_is_token_ids(self, body: RequestBody) -> bool:
        return has_token_ids(body.raw(self.ids_field))

    def stated_limit(self, body: RequestBody) -> tuple[str, int] | None:
        # A null asks for as many as fit, and only a missing limit means the default.
        is_null = self.sampling(body).fields.get(self.limit_fields[0]) == NULL
        return None if is_null else super().stated_limit(body)

    asking_for_usage = Route.asking_for_usage  # every event has it

    def cached_tokens(self, usage: Usage) -> int | None:
        return count_in(usage, "cached_tokens")

    def _prompt_field(self, body: RequestBody) -> str:
        return self.ids_field if body.raw("text") == NULL else "text"

    def _is_batch(self, body: RequestBody) -> bool:
        name = self._prompt_field(body)
        return any(one is not body.raw(name) for one in body.read(name, prompts_in))

    def _check_one(self, body: RequestBody) -> None:
        if _starts_with(body.raw("text"), b"["):
            raise ProxyError(400, "`text` must be a string, or a list of some", "text")
        if body.raw(SAMPLING) != NULL:
            super().refuse_unsupported(body)
        if positive_number(self.sampling(body), "beam_width") > 1:
            raise ProxyError(400, "a beam search is not supported", "beam_width")
        for name in _MEDIA:
            # An object can bring a hash or features, which an engine may cache for other clients.
            if body.raw(name) != NULL and not body.read(name, _are_files):
                raise ProxyError(400, f"each file in `{name}` must be a URL or base64", name)


def _items(value: msgspec.Raw) -> list[msgspec.Raw]:
    """Return a list's items. Any other value, or an empty list, stands for itself."""
    return prompts_in(value, _ANY_START) or [value]


def _starts_with(value: msgspec.Raw, byte: bytes) -> bool:
    return memoryview(value)[:1] == byte


def _are_files(value: msgspec.Raw) -> bool:
    return decode_or_none(_FILES, value) is not None
