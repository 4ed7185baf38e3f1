"""What an outbox holds. The names of a message's fields are a stored format."""

from typing import NamedTuple

from msgspec import DecodeError, Struct, msgpack

from tarry.errors import SerializationError
from tarry.model.commands import Reuse, RunTemplate
from tarry.model.durations import Span
from tarry.store.secrecy.keys import Keys, MissingKeyError, NotAuthenticError, key_id_in

_VERSION = 1


class Entry(NamedTuple):
    """A row. tarry's own calls fill in `message`, and plain SQL the columns before it."""

    id: int
    uid: str
    created_at: str
    workflow: str | None
    arguments: str | None
    key: str | None
    token: str | None
    payload: str | None
    resume_id: str | None
    message: bytes | None
    refusal: str | None

    @property
    def name(self) -> str:
        """An id alone may be used again."""
        return f"{self.id} {self.uid}"


class KeyOfRun(Struct, array_like=True):
    text: str
    namespace: str
    digests: tuple[bytes, bytes]
    aliases: tuple[str, ...]
    reuse: Reuse


class RunToStart(Struct, omit_defaults=True):
    run_id: str
    template: RunTemplate
    key: KeyOfRun | None = None
    is_by_name: bool = False
    handles_failure: bool = False


class PayloadToPost(Struct):
    token: str
    resume_id: str
    payload: bytes
    shape: str
    made_at: int
    keep: Span


class Message(Struct, omit_defaults=True):
    """With both, the run is the post's `start=`."""

    run: RunToStart | None = None
    post: PayloadToPost | None = None
    trace: str | None = None

    def to_bytes(self) -> bytes:
        return bytes([_VERSION]) + msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Message":
        if data[:1] != bytes([_VERSION]):
            raise SerializationError("The message is damaged, or from a newer release of tarry.")
        try:
            return _read_message(data[1:])
        except DecodeError:
            raise SerializationError("The message is damaged: it cannot be read.") from None


_read_message = msgpack.Decoder(Message).decode


def encrypted(keys: Keys, value: bytes, *place: str) -> bytes:
    return keys[0].encrypt(value, msgpack.encode(place)) if keys else value


def decrypted(keys: Keys, stored: bytes, *place: str) -> bytes:
    if (key_id := key_id_in(stored)) is None:
        return stored
    if (key := keys.key_of(stored)) is None:
        raise MissingKeyError.of("A value in the outbox's database", key_id)
    try:
        return key.decrypt(stored, msgpack.encode(place))
    except NotAuthenticError:
        raise SerializationError(
            "The value has been altered, or moved from another row, and is refused."
        ) from None
