"""Encryption keys, and one value under one of them: AES-256-GCM, with a subkey from HKDF.

A stored value is the mark, the key's id, the subkey's salt, a nonce, and then the ciphertext.
"""

import base64
import hmac
import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Self

from tarry.errors import StoreError, UsageError, missing_extra

Given = str | Iterable[str] | None
VARIABLE = "TARRY_ENCRYPTION_KEYS"
MARK = b"\xc1enc"  # MessagePack never uses its first byte
_KEY_BYTES, _ID_BYTES, _SALT_BYTES, _NONCE_BYTES = 32, 6, 16, 12
_ID_END = len(MARK) + _ID_BYTES
_HEADER_END = _ID_END + _SALT_BYTES
_NONCE_END = _HEADER_END + _NONCE_BYTES
_USES = 2**28  # of a subkey. Random nonces are safe for 2**32


class MissingKeyError(StoreError):
    @classmethod
    def of(cls, what: str, key_id: str) -> Self:
        return cls(
            f"{what} is encrypted, with a key (id {key_id}) that this process lacks. "
            f"Give it that key in {VARIABLE} or encryption_keys=."
        )


class NotAuthenticError(Exception):
    """The value has been altered, or belongs somewhere else."""


def new_key() -> str:
    return base64.urlsafe_b64encode(os.urandom(_KEY_BYTES)).decode()


def key_id_in(stored: bytes) -> str | None:
    return stored[len(MARK) : _ID_END].hex() if stored.startswith(MARK) else None


class Key:
    def __init__(self, text: str, material: bytes) -> None:
        self.text, self._material = text, material
        self.id = hmac.digest(material, b"tarry key id", "sha256")[:_ID_BYTES].hex()
        self.prefix = MARK + bytes.fromhex(self.id)
        self._subkey = lru_cache(maxsize=1024)(self._derive)
        self._renew()

    def _derive(self, header: bytes) -> Any:
        try:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
            from cryptography.hazmat.primitives.hashes import SHA256
            from cryptography.hazmat.primitives.kdf.hkdf import HKDF
        except ModuleNotFoundError:
            raise StoreError(missing_extra("Encryption", "cryptography", "crypto")) from None
        return AESGCM(HKDF(SHA256(), _KEY_BYTES, header, b"tarry values").derive(self._material))

    def _renew(self) -> None:
        header = self.prefix + os.urandom(_SALT_BYTES)
        self._in_use, self._uses_left = (header, self._subkey(header).encrypt), _USES

    def encrypt(self, value: bytes, place: bytes) -> bytes:
        """It can be decrypted only with the same `place`."""
        self._uses_left -= 1
        if self._uses_left < 0:
            self._renew()
        (header, encrypt), nonce = self._in_use, os.urandom(_NONCE_BYTES)
        return b"".join((header, nonce, encrypt(nonce, value, place)))

    def decrypt(self, stored: bytes, place: bytes) -> bytes:
        subkey, nonce = self._subkey(stored[:_HEADER_END]), stored[_HEADER_END:_NONCE_END]
        try:
            return subkey.decrypt(nonce, stored[_NONCE_END:], place)  # type: ignore[no-any-return]
        except Exception:  # InvalidTag, whose package is optional, or a nonce cut short
            raise NotAuthenticError from None


class Keys(tuple[Key, ...]):
    """A process's keys, in the order given. There may be none."""

    def __repr__(self) -> str:
        return f"Keys({[key.id for key in self]})"

    def texts(self) -> list[str]:
        return [key.text for key in self]

    def key_of(self, stored: bytes) -> Key | None:
        for key in self:
            if stored.startswith(key.prefix):
                return key
        return None


NO_KEYS = Keys()


def read(given: Given) -> Keys:
    """With None, those of the environment."""
    source = "encryption_keys"
    if given is None:
        if (given := os.environ.get(source := VARIABLE)) is None:
            return NO_KEYS
    elif isinstance(given, bytes) or not isinstance(given, Iterable):
        raise UsageError(f"{source} takes a list of keys, as text.")
    if not isinstance(given, str):
        return _parse(source, tuple(given))
    if not (texts := given.replace(",", " ").split()):
        raise UsageError(f"{source} is set, but empty. Give it a key, or unset it.")
    return _parse(source, tuple(texts))


@lru_cache(maxsize=16)
def _parse(source: str, texts: tuple[str, ...]) -> Keys:
    keys = {}
    for number, text in enumerate(texts, 1):
        try:
            bare = text.strip().strip("'\"").rstrip("=")
            material = base64.b64decode(f"{bare}=", b"-_", validate=True)
        except (ValueError, TypeError, AttributeError):
            material = b""
        if len(material) != _KEY_BYTES:  # the text is not quoted, as it may be nearly right
            raise UsageError(
                f"Key {number} of {source} is not {_KEY_BYTES} bytes in base64 text. "
                "Make one with `tarry keys new`."
            )
        keys[material] = Key(bare, material)
    return Keys(keys.values())
