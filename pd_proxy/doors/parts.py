"""The three ways in which workers share: parts of a snapshot, events, and calls. No I/O."""

from typing import ClassVar, Generic, TypeVar

from msgspec import msgpack

from pd_proxy.doors.messages import Worker

S = TypeVar("S")
A = TypeVar("A")


class Part(Generic[S]):
    """One kind of state. Each worker says only its own, whole, so loss and repeats do no harm."""

    name: ClassVar[str]  # it stays the same in every release, or else the two cannot share it
    schema: ClassVar[type]  # that of S

    def say(self, now: float) -> S:
        """Return our own state. Later changes must not alter what has been returned."""
        raise NotImplementedError

    def hear(self, worker: Worker, said: S, now: float) -> None:
        """Another worker has said something else than before."""

    def hear_own(self, said: S, now: float) -> None:
        """What we said is back. We have heard all that came before it, and all will hear it.

        While we are CUT_OFF, this holds only for our siblings.
        """

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        """Unless it has left in order, it may have died in mid-request, or may still be serving."""


class Topic(Generic[S]):
    """A kind of event."""

    def __init__(self, name: str, schema: type[S]) -> None:
        self.name, self.decode = name, msgpack.Decoder(schema).decode


class Call(Generic[S, A]):
    """A kind of question, with the type of its answer."""

    def __init__(self, name: str, question: type[S], answer: type[A]) -> None:
        self.question, self.decode_answer = Topic(name, question), msgpack.Decoder(answer).decode
