"""The envelope of a large value in a log.

Its large stretches are kept beside the log as pieces, which are known by their digests. So a run
stores each once, however many events and values hold it. A piece has flags that say how it is
coded. A small value has no envelope, and neither has any value of format 1.
"""

import hmac
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from msgspec import DecodeError, Raw, Struct, msgpack
from msgspec.structs import replace

from tarry.model import bounds, events
from tarry.model.events import AnyEvent
from tarry.store.rows import PieceRow

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

E = TypeVar("E", bound=AnyEvent)
MARK = b"\xc1"  # MessagePack never uses it
OPENING = MARK + b"\x93"  # with the header of an `Envelope`; seldom found elsewhere
DAMAGE = (DecodeError, zstd.ZstdError)  # what reading a damaged log raises
_COMPRESSED = 1  # with Zstandard
_LEVEL = 1  # a quick one, as the writer holds the lock meanwhile
_SMALLEST_PIECE = 32  # longer than a stand-in; see tx/bulk.py
_FEW_MEMBERS, _WORTH_A_LOOK = 128, 1024  # bytes for each further member
_SAMPLE_BYTES = 2**14
_VALUE_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((events.RunCreated, events.RunContinued, events.CallMade), ("arguments",)),
    **dict.fromkeys((events.StepQueued, events.StepStarted), ("arguments",)),
    **dict.fromkeys((events.RunCompleted, events.StepCompleted), ("result",)),
    events.HookReceived: ("payload", "taken"),
    events.HookReplied: ("value",),
}


class Envelope(Struct, array_like=True, gc=False):
    size: int
    pieces: list[str]  # their digests
    around: list[bytes]  # the rest of the value: what comes before each piece, and after the last


_read_envelope = msgpack.Decoder(Envelope).decode
_read_members = msgpack.Decoder(list[Raw] | dict[str, Raw] | msgpack.Ext).decode


def with_values(event: E, change: Callable[[bytes], bytes]) -> E:
    """The event with each of its values changed. It is a copy if any has."""
    if isinstance(event, events.AwaitedRunEnded):
        ending = with_values(event.ending, change)
        return event if ending is event.ending else replace(event, ending=ending)
    for name in _VALUE_FIELDS.get(type(event), ()):
        value = getattr(event, name)
        if value is not None and (changed := change(value)) is not value:
            event = replace(event, **{name: changed})
    return event


def values_in(event: AnyEvent) -> list[bytes]:
    if isinstance(event, events.AwaitedRunEnded):
        return values_in(event.ending)
    values = (getattr(event, name) for name in _VALUE_FIELDS.get(type(event), ()))
    return [value for value in values if value is not None]


def has_large_value(logged: list[AnyEvent]) -> bool:
    least = least_bytes()
    for event in logged:  # without `values_in`, as a fan-out has many
        for name in _VALUE_FIELDS.get(type(event), ()):
            if len(getattr(event, name) or b"") >= least:
                return True
        if type(event) is events.AwaitedRunEnded and has_large_value([event.ending]):
            return True
    return False


def envelopes_in(event: AnyEvent) -> list[Envelope]:
    return [_read_envelope(value[1:]) for value in values_in(event) if value.startswith(MARK)]


def size_of(stored: bytes) -> int:
    return _read_envelope(stored[1:]).size


def digests_of(stored: bytes) -> list[str]:
    return _read_envelope(stored[1:]).pieces


def digests_in(envelopes: list[Envelope]) -> list[str]:
    return [digest for each in envelopes for digest in each.pieces]


def least_bytes() -> int:
    return max(bounds.SHARED_VALUE_BYTES, _SMALLEST_PIECE)


class Sealed(NamedTuple):
    value: bytes
    stored: bytes  # its envelope
    pieces: dict[str, memoryview]  # by digest


class Sealer(dict[int, Sealed]):
    """Digests each large value once, however often it is asked for."""

    __slots__ = ("_secret",)

    def __init__(self, secret: bytes) -> None:
        self._secret = secret  # of an encrypted store, where a digest must not confirm a guess

    def seal(self, value: bytes) -> Sealed | None:
        if len(value) < least_bytes() or value.startswith(MARK):
            return None
        if id(value) not in self:
            self[id(value)] = _seal(value, self._secret)
        return self[id(value)]


def _seal(value: bytes, secret: bytes) -> Sealed:
    whole, done = memoryview(value), 0
    sealed = Envelope(len(value), [], [])
    pieces: dict[str, memoryview] = {}
    most = max(bounds.PIECE_BYTES, _SMALLEST_PIECE)
    for start, end in _stretches(whole, 0):
        for first in range(start, end, most):
            piece = whole[first : min(first + most, end)]
            pieces[digest := hmac.digest(secret, piece, "sha256").hex()[:32]] = piece
            sealed.pieces.append(digest)
            sealed.around.append(value[done:first])
            done = first + len(piece)
    sealed.around.append(value[done:])
    return Sealed(value, MARK + msgpack.encode(sealed), pieces)


def _stretches(value: memoryview, at: int) -> list[tuple[int, int]]:
    """The innermost large parts, so that a value is cut alike wherever another holds it.

    What lies between them is a stretch too, unless it is short.
    """
    least, found, done = least_bytes(), [], 0
    shortest = max(least // 32, _SMALLEST_PIECE)
    large = [(start, end) for start, end in _members(value) if end - start >= least]
    for start, end in large:
        if start - done >= shortest:
            found.append((at + done, at + start))
        found += _stretches(value[start:end], at + start)
        done = end
    if len(value) - done >= shortest:
        found.append((at + done, at + len(value)))
    return found


def _members(value: memoryview) -> Iterator[tuple[int, int]]:
    """Where those of an extension, an array or a map are, unless they are many and small."""
    if 0x80 <= value[0] <= 0x9F or 0xC7 <= value[0] <= 0xC9:
        end = 1
    elif 0xDC <= value[0] <= 0xDF:
        end = 5 if value[0] % 2 else 3
        if int.from_bytes(value[1:end]) > _FEW_MEMBERS + len(value) // _WORTH_A_LOOK:
            return
    else:
        return
    try:
        members = _read_members(value)
    except (DecodeError, RecursionError):  # an extension's text only looked like MessagePack
        return
    if isinstance(members, msgpack.Ext):
        yield len(value) - len(memoryview(members.data)), len(value)
        return
    for key, member in members.items() if isinstance(members, dict) else enumerate(members):
        start = end + (len(msgpack.encode(key)) if isinstance(key, str) else 0)
        yield start, (end := start + len(member))


def piece_row(run_id: str, digest: str, log: int, piece: memoryview) -> PieceRow:
    """Compressed if that saves an eighth. A sample from its middle spares the attempt."""
    sample = piece[len(piece) // 2 :][:_SAMPLE_BYTES]
    if _pays(sample, zstd.compress(sample, _LEVEL)) and _pays(
        piece, packed := zstd.compress(piece, _LEVEL)
    ):
        return PieceRow(run_id, digest, log, _COMPRESSED, packed)
    return PieceRow(run_id, digest, log, 0, bytes(piece))


def _pays(plain: memoryview, packed: bytes) -> bool:
    return 8 * len(packed) <= 7 * len(plain)


def opened(event: E, pieces: Mapping[str, PieceRow]) -> E:
    def contents(row: PieceRow) -> bytes:
        return zstd.decompress(row.data) if row.flags & _COMPRESSED else row.data

    def whole(value: bytes) -> bytes:
        if not value.startswith(MARK):
            return value
        sealed = _read_envelope(value[1:])
        parts = [sealed.around[0]]
        for digest, after in zip(sealed.pieces, sealed.around[1:], strict=True):
            parts += contents(pieces[digest]), after
        return b"".join(parts)

    return with_values(event, whole)
