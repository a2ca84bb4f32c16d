"""Finding a decoder that does not pull from a prefiller, where only the engines' settings say so.

Such a decoder answers with garbage and status 200. But its first token is made from the prefiller's
work, so without sampling the two must agree on it. Garbage can agree by chance, so:

1. We compare those tokens in every hand-off, until a pair has agreed on three different ones.
2. If they differ, a trial with hand-offs of our own shows whether that was due to sampling.
3. From then on, only a trial can prove the pair.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from enum import Enum, auto
from weakref import WeakKeyDictionary

import msgspec

from pd_proxy.discovery.questions import Questions
from pd_proxy.scheduling.matching import Matching
from proxy_core.api import COMPLETIONS
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.lifecycle import Epoch
from proxy_core.errors import Cause, ProxyError
from proxy_core.family.probes import new_probe_id
from proxy_core.http.body import RequestBody
from proxy_core.http.decoding import decode_or_none
from proxy_core.tasks import spawn

log = logging.getLogger(__name__)

# Any model is sure of the next token, and it is another for each.
_PROMPTS = (
    "a b c d e f g h i j k",
    "Monday, Tuesday, Wednesday, Thursday,",
    "January, February, March, April,",
)
_TOKENS_TO_PROVE, _TOKENS_TO_PASS_A_TRIAL = 3, 2
# Any other field may force the first token, as a grammar does, and then it proves nothing.
_PLAIN_FIELDS = {
    *("model", "prompt", "messages", "max_tokens", "max_completion_tokens", "stop", "seed", "user"),
    *("temperature", "top_p", "top_k", "stream", "stream_options", "cache_salt", "ignore_eos"),
}
# A pull can also fail for a passing reason, so a pair gets another chance after this long.
_REST = 60.0


class Pulling(Enum):
    """What our own hand-offs have shown of a decoder."""

    PULLS = auto()
    DOES_NOT = auto()
    CANNOT_BE_TOLD = auto()
    NO_ANSWER = auto()


class _Text(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    message: _Text = msgspec.field(default_factory=_Text)
    delta: _Text = msgspec.field(default_factory=_Text)


class _Reply(msgspec.Struct):
    choices: list[_Choice] = []


_REPLY = msgspec.json.Decoder(_Reply)


class _Evidence(msgspec.Struct):
    tokens: set[str] = set()  # on which the pair has agreed
    is_doubted: bool = False
    is_proven: bool = False


class FixedPeers:
    """Knows which pairs work, and has `Matching` keep the others apart."""

    def __init__(
        self, questions: Questions, matching: Matching, note_stranded: Callable[[str], None]
    ) -> None:
        self._note_stranded = note_stranded
        self._questions, self._matching = questions, matching
        self._evidence: WeakKeyDictionary[Epoch, WeakKeyDictionary[Epoch, _Evidence]]
        self._evidence = WeakKeyDictionary()
        self._trials: dict[tuple[Epoch, Epoch], asyncio.Task[Pulling]] = {}

    async def has_pulled(
        self,
        prefiller: Rank,
        decoder: Rank,
        request: RequestBody,
        prefill_reply: bytes,
        output: Iterable[bytes],
    ) -> bool:
        """`output` is the decoder's reply, or the payloads of its first events.

        Raises ProxyError if that cannot be found out just now.
        """
        key = prefiller.endpoint.lifecycle.epoch, decoder.endpoint.lifecycle.epoch
        of_decoder = self._evidence.setdefault(key[1], WeakKeyDictionary())
        if (evidence := of_decoder.setdefault(key[0], _Evidence())).is_proven:
            return True
        token = _text_of(prefill_reply) if request.fields.keys() <= _PLAIN_FIELDS else ""
        agrees = token.strip() and "".join(map(_text_of, output)).startswith(token)
        if agrees and not evidence.is_doubted:
            evidence.tokens.add(token)
            evidence.is_proven = len(evidence.tokens) >= _TOKENS_TO_PROVE
            return True
        evidence.is_doubted = True
        if not (trial := self._trials.get(key)):
            trial = self._trials[key] = spawn(self._try(prefiller, decoder))
            trial.add_done_callback(lambda _: self._trials.pop(key))
        if (verdict := await asyncio.shield(trial)) is Pulling.NO_ANSWER:
            why = f"cannot tell whether {decoder.endpoint.label} has pulled the KV"
            raise ProxyError(503, why, cause=Cause.STALE)
        evidence.is_proven = verdict is not Pulling.DOES_NOT
        return evidence.is_proven

    async def _try(self, prefiller: Rank, decoder: Rank) -> Pulling:
        verdict = await self._compare(prefiller, decoder)
        if verdict is not Pulling.PULLS:
            for _ in _PROMPTS:
                self._note_stranded("we asked for it to see whether a decoder pulls it")
        if verdict is Pulling.DOES_NOT:
            pair = prefiller.endpoint, decoder.endpoint
            log.warning("%s does not pull KV from %s", pair[1].label, pair[0].label)
            self._matching.keep_apart(*pair)
            asyncio.get_running_loop().call_later(_REST, self._matching.let_pair, *pair)
        return verdict

    async def _compare(self, prefiller: Rank, decoder: Rank) -> Pulling:
        ids = [new_probe_id() for _ in _PROMPTS]
        try:
            wanted = await self._first_tokens(prefiller, ids)
            # If the prefiller's tokens do not depend on the prompt, no decoder can be told by them.
            if len(set(wanted)) == 1:
                return Pulling.CANNOT_BE_TOLD
            made = await self._first_tokens(decoder, ids)
        except ProxyError:
            return Pulling.NO_ANSWER
        agreed = {ours for ours, theirs in zip(wanted, made, strict=True) if ours == theirs}
        return Pulling.PULLS if len(agreed) >= _TOKENS_TO_PASS_A_TRIAL else Pulling.DOES_NOT

    async def _first_tokens(self, rank: Rank, ids: list[str]) -> list[str]:
        tokens = []
        for prompt, id_ in zip(_PROMPTS, ids, strict=True):
            fields = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
            reply = await self._questions.answer(rank, COMPLETIONS, fields, id_)
            tokens.append(_text_of(reply.body))
        return tokens


def _text_of(payload: bytes) -> str:
    choices = (decode_or_none(_REPLY, payload) or _Reply()).choices
    return "".join(one.text or one.message.content or one.delta.content or "" for one in choices)
