"""Which keys a store is under, and what that asks of a process."""

import os

from msgspec.structs import replace

from tarry.errors import StoreError
from tarry.model.charter import Charter
from tarry.store.secrecy.cipher import Cipher
from tarry.store.secrecy.keys import Key, Keys, MissingKeyError, NotAuthenticError

_SECRET_BYTES = 32
_PLACE = b"the store's secret"


def cipher_for(keys: Keys, charter: Charter) -> Cipher:
    return Cipher(keys, charter, _first_in_force(keys, charter), _secret(keys, charter))


def _first_in_force(keys: Keys, charter: Charter) -> Key | None:
    return next((key for key in keys if key.id not in charter.retired), None)


def _secret(keys: Keys, charter: Charter) -> bytes:
    for key in keys:
        if (wrapped := charter.secrets.get(key.id)) is not None:
            try:
                return key.decrypt(wrapped, _PLACE)
            except NotAuthenticError:
                raise StoreError("The store's own secret has been altered.") from None
    return b""


def refusal(keys: Keys, charter: Charter, name: str) -> StoreError | None:
    """A writer needs every key, as any commit may have to move what another process wrote."""
    lacking = sorted(charter.secrets.keys() - {key.id for key in keys})
    return MissingKeyError.of(name, lacking[0]) if lacking else None


def enrolled(keys: Keys, charter: Charter) -> Charter:
    """As it must stand before these keys write."""
    key = _first_in_force(keys, charter)
    if key is None or key.id in charter.secrets:
        return charter
    wrapped = key.encrypt(_secret(keys, charter) or os.urandom(_SECRET_BYTES), _PLACE)
    return replace(charter, secrets=charter.secrets | {key.id: wrapped})


def rotating(keys: Keys, charter: Charter) -> Charter:
    """From here on every writer encrypts with the first of these keys, whatever its own order."""
    retired = sorted({*charter.retired, *charter.secrets} - {keys[0].id})
    return enrolled(keys, replace(charter, retired=retired))


def rotated(keys: Keys, charter: Charter) -> Charter:
    """Once nothing is left that a retired key, or none, wrote."""
    if keys[0].id in charter.retired:
        raise StoreError("Another rotation has begun meanwhile, to another key. Finish that one.")
    kept = {name: each for name, each in charter.secrets.items() if name not in charter.retired}
    return replace(charter, secrets=kept, has_clear=False)
