"""Payloads, which come from outside: a hook's class validates each one, whoever made it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from tarry.codec import comparing, decoding, encoding, forms, matching, wire
from tarry.codec.decoding import Restorer
from tarry.codec.typed import codec_for
from tarry.errors import SerializationError, TarryError, TypeValidationError

_WHAT = "the payload"


class PayloadCodec:
    def __init__(self, payload_type: Any) -> None:
        self._codec = codec_for(payload_type)
        self._name: str = payload_type.__name__
        self._is_valid = matching.test_for(payload_type, matching.Doubt.ALL)
        # An instance of a generic class need not say what its type arguments are.
        self._is_open = bool(getattr(payload_type, "__parameters__", ()))

    @cached_property
    def has_varying_default(self) -> bool:
        return any(map(forms.has_varying_default, self._codec.converter.survey.classes))

    def encode(self, payload: Any) -> bytes:
        """Refuses what the payload's own class would not take back as it is."""
        codec = self._codec
        encoder = encoding.Encoder(codec.roster)
        try:
            data = encoder.encode(payload)
            if not (encoder.strangers or encoder.has_custom) and self._is_valid([payload]):
                return data
        except encoding.UnstorableError:
            pass  # conversion may mend that, or else says why not
        if self._is_open and encoder.strangers:  # the hook's type arguments may name them
            return encoding.encode(codec.converter.convert(payload, self._name), self._name)
        data = codec.encode(payload, self._name)
        misfit: TarryError | None = None
        for form in self._forms(payload, data):
            try:
                if self._validated(form, data, self._name, by_alias=False) is None:
                    return wire.check_size(form)
            except TypeValidationError as error:
                misfit = misfit or error
        raise misfit or SerializationError(
            f"{self._name} would come back changed: a field is not of its annotated type, "
            "is not one that __init__ takes, or has a validator that alters it each time it runs."
        )

    def needs_type_arguments(self, payload: Any) -> bool:
        """Whether it holds a class that only those can bring back."""
        return self._is_open and bool(self._codec.store(payload, self._name)[1].strangers)

    def _forms(self, payload: Any, data: bytes) -> Iterator[bytes]:
        yield data
        # A field such as Base64Bytes holds one thing, and takes another as its input.
        with suppress(Exception):
            adapter = self._codec.converter.adapter
            (dumped,) = adapter.dump_python((payload,), round_trip=True, warnings=False)
            yield wire.wrap(wire.TWOFOLD, wire.pack([encoding.encode(dumped), data]))

    def _validated(
        self, data: bytes, expected: bytes, what: str, *, by_alias: bool
    ) -> bytes | None:
        """What the class makes of the contents, unless that is what was expected."""
        codec, read = self._codec, decoding.decode_without_classes

        def make(*, drops_defaults: bool) -> bytes | None:
            value = codec.validate_contents(
                data, what, by_alias=by_alias, drops_defaults=drops_defaults
            )
            made = codec.store(value, what)[0]
            return None if comparing.same(made, expected) or read(made) == read(expected) else made

        made = make(drops_defaults=False)
        with suppress(TypeValidationError):  # a class does not validate its own defaults
            if made is not None and make(drops_defaults=True) is None:
                return None
        return made

    def admit(self, data: bytes) -> tuple[Any, bytes | None]:
        """A new payload's value, and its stored form if the bytes sent do not give it for good."""
        codec, restorer = self._codec, Restorer(self._codec.roster)
        restored = restorer.read(data)
        is_whole = not (restorer.bare or restorer.has_filled_in)
        if is_whole and self._is_valid([restored]):
            return restored, None
        is_own = not restorer.bare and codec.converter.matches([restored])
        try:
            expected = codec.store(restored, _WHAT)[0] if is_own else data
            made = self._validated(data, expected, _WHAT, by_alias=not is_own)
        except SerializationError:  # its validators make what cannot be stored; they run again
            return codec.validate_contents(data, _WHAT, by_alias=not is_own), None
        if made is not None:
            return self.read(made), made
        value = restored if is_own else self.read(data)
        if not (is_own and is_whole):
            taken = codec.store(value, _WHAT)[0]
            if codec.roster.has_secret or comparing.digest(taken) != comparing.digest(data):
                return self.read(taken), taken
        return value, None

    def admit_again(self, data: bytes, taken: bytes | None) -> Any:
        """The value that a payload had when it was admitted, if today's class accepts it too."""
        value, made = self.admit(data)
        return value if made is None and taken is None else self.read(taken or data)

    def read(self, data: bytes, *, by_alias: bool = True) -> Any:
        return self._codec.decode(data, _WHAT, by_alias=by_alias)


@lru_cache(maxsize=1024)
def payload_codec(payload_type: Any) -> PayloadCodec:
    return PayloadCodec(payload_type)
