"""What a worker and its child process say to each other: a length, and then one of these."""

from typing import Any

from msgspec import Struct, msgpack

from tarry.model.failure import Failure
from tarry.runtime.addresses import Address
from tarry.runtime.current import Stream, StreamVerb
from tarry.runtime.retries import Judgement

LENGTH_BYTES = 8


class Message(Struct, array_like=True, tag=True):
    pass


# From the worker. The child answers each with `Done`.


class Load(Message):
    address: Address
    name: str
    full_name: str
    has_around: bool
    # Of the worker.
    argv: list[str]
    package: str | None
    store: str
    keys: list[str]
    log_level: int
    set_ups: list[str]  # of its frameworks


class Call(Message):
    address: Address
    full_name: str
    scope: list[Any]  # the plain fields of its `StepScope`
    spelling: tuple[int, int] | None
    arguments: bytes


# From the child, during a call. The worker answers all but the first three with `Done`.


class Beat(Message):
    checkpoint: bytes | None


class Log(Message):
    logger: str
    level: int
    text: str


class Lend(Message):
    """The step begins or ends a wait for tarry."""

    begins: bool


class Send(Message):
    stream: Stream
    verb: StreamVerb
    chunk: bytes


class Enter(Message):
    """An async context manager of `around_step`."""

    place: int


class Exit(Message):
    failure: Failure | None


class Done(Message):
    value: bytes = b""
    failure: Failure | None = None
    judgement: Judgement | None = None


AnyMessage = Load | Call | Beat | Log | Lend | Send | Enter | Exit | Done
decode = msgpack.Decoder(AnyMessage).decode


def encode(message: Message) -> bytes:
    data = msgpack.encode(message)
    return len(data).to_bytes(LENGTH_BYTES) + data
