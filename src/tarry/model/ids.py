"""Ids. They are unique and carry a time; order always comes from the store."""

import base64
import os
from functools import lru_cache
from hashlib import blake2b

from ulid import ULID, base32

_FIVE_BITS_AS_A_DIGIT = base32.ENCODE.encode() * 8


def new_id(now: int) -> str:
    # All 80 bits are drawn afresh, since a counter would repeat after a fork.
    return _timestamp(now // 1000) + os.urandom(16).translate(_FIVE_BITS_AS_A_DIGIT).decode()


def derived_id(time: int, secret: bytes, name: str) -> str:
    """For a rule, which must arrive at the same id in each of its passes."""
    digest = blake2b(name.encode(), key=secret, digest_size=16, person=b"id").digest()
    return _timestamp(time // 1000) + digest.translate(_FIVE_BITS_AS_A_DIGIT).decode()


@lru_cache(maxsize=1)
def _timestamp(milliseconds: int) -> str:
    return base32.encode_timestamp(milliseconds.to_bytes(6))


def time_in(resume_id: str) -> int | None:
    """The time in an id that is a ULID."""
    try:
        return ULID.from_str(resume_id).milliseconds * 1000
    except ValueError:
        return None


@lru_cache(maxsize=1024)
def short_hash(text: str) -> str:
    """Names a token where the token itself must not appear."""
    return blake2b(text.encode(), digest_size=6).hexdigest()


def generate_token(secret: bytes, hook_id: str) -> str:
    digest = blake2b(hook_id.encode(), key=secret, digest_size=24).digest()
    return "t" + base64.urlsafe_b64encode(digest).decode()  # never reads as a command's option
