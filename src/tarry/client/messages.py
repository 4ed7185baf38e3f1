"""A resume as bytes, to travel on the user's own queue."""

from dataclasses import dataclass, field
from hashlib import blake2b

import msgspec

from tarry.codec import comparing, decoding, wire
from tarry.errors import SerializationError, TarryError
from tarry.model import limits
from tarry.model.events import PROTOCOL_VERSION

_MAGIC = b"tarry"
_CHECKSUM_BYTES = 8
_read_fields = msgspec.msgpack.Decoder(tuple[str, str, str, int, str, bytes, str | None]).decode


def _checksum(data: bytes) -> bytes:
    return blake2b(data, digest_size=_CHECKSUM_BYTES).digest()


@dataclass(frozen=True)
class ResumeMessage:
    """A payload bound to one hook. `tarry.deliver()` takes it, any number of times."""

    token: str = field(repr=False)
    hook_id: str
    resume_id: str
    made_at: int
    shape: str
    payload: bytes = field(repr=False)
    trace: str | None = None

    def to_bytes(self) -> bytes:
        fields = (self.token, self.hook_id, self.resume_id, self.made_at, self.shape, self.payload)
        data = _MAGIC + bytes([PROTOCOL_VERSION]) + wire.pack((*fields, self.trace))
        return data + _checksum(data)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "ResumeMessage":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise SerializationError(f"A resume message is bytes, not {type(data).__name__}.")
        data = bytes(data)
        if not data.startswith(_MAGIC) or len(data) <= len(_MAGIC) + _CHECKSUM_BYTES:
            raise SerializationError("These bytes are not a tarry resume message.")
        if (version := data[len(_MAGIC)]) not in range(1, PROTOCOL_VERSION + 1):
            raise SerializationError(
                f"The resume message has format version {version}; "
                f"this release reads up to version {PROTOCOL_VERSION}."
            )
        body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
        if _checksum(body) != checksum:
            raise SerializationError("The resume message is damaged: its checksum does not match.")
        try:
            message = cls(*_read_fields(body[len(_MAGIC) + 1 :]))
            for name in (message.token, message.hook_id, message.resume_id):
                limits.check_name("name", name)
            decoding.decode_for_display(wire.check_size(message.payload))
            comparing.digest(message.payload)  # refuses what tarry's encoder would not have written
        except (ValueError, msgspec.DecodeError, TarryError):
            raise SerializationError("The resume message is damaged: it cannot be read.") from None
        if message.made_at < 0:
            raise SerializationError("The resume message is damaged: it has no valid time.")
        return message
