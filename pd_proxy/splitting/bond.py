"""What binds the parts of a split request together: one reply must come from one set of weights."""

import asyncio

from pd_proxy.admission.gate import Passage
from pd_proxy.scheduling.matching import Constraints
from proxy_core.endpoints.endpoint import Rank
from registry.messages import Build


class Bond:
    """The first part's decoder decides the weights, so the other parts follow that part.

    Samples of one prompt follow only once it has been prefilled, and then find it in a cache.
    """

    prefiller: Rank | None = None
    build: Build | None = None
    _pauses = _misses = 0
    _adapter: str | None = ""

    def __init__(self, has_one_prompt: bool) -> None:
        self.may_follow = asyncio.Event()
        self._has_one_prompt = has_one_prompt

    def note_decoder(self, build: Build, passage: Passage) -> None:
        if not self.build:
            self.build, self._pauses, self._misses = build, passage.pauses, passage.misses
            self._adapter = passage.adapter
        if not self._has_one_prompt:
            self.may_follow.set()

    def note_prefilled(self, prefiller: Rank | None) -> None:
        if not self.may_follow.is_set():
            self.prefiller = prefiller
            self.may_follow.set()

    def bind(self, passage: Passage, constraints: Constraints) -> Constraints:
        passage.bind(self._pauses, self._misses)
        passage.keep_to_adapter(self._adapter)
        return constraints._replace(began_on=self.build, is_part=True)
