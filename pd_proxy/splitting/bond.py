"""What binds the parts of a split request together: one reply must come from one set of weights."""

import asyncio

from pd_proxy.admission.gate import Passage
from pd_proxy.scheduling.matching import Constraints
from registry.messages import Build


class Bond:
    """The first part's decoder decides the weights. The other parts wait until it has one."""

    _build: Build  # `make` sets these two
    _pauses: int

    def __init__(self) -> None:
        self.is_made = asyncio.Event()

    def make(self, build: Build, passage: Passage) -> None:
        if not self.is_made.is_set():
            self._build, self._pauses = build, passage.pauses
            self.is_made.set()

    def bind(self, passage: Passage, constraints: Constraints) -> Constraints:
        passage.bind(self._pauses)
        return constraints._replace(began_on=self._build, is_part=True)
