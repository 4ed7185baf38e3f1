"""A payload with the checks that its rule needs, which cannot itself look inside a value."""

from tarry.codec import comparing, fitting, shapes
from tarry.store.rules.sending import Send

NO_SHAPE = "json"  # no hook's, so the store checks the payload against the hook's schema


def new_send(
    token: str, resume_id: str, payload: bytes, made_at: int, shape: str, *, is_new: bool = False
) -> Send:
    digest = comparing.quick_digest(payload) if is_new else comparing.digest(payload)
    is_generic = shape == shapes.NEEDS_TYPE_ARGUMENTS
    check_fits = fitting.check_stored_generic if is_generic else fitting.check_stored
    checks = check_fits, comparing.same_payload
    return Send(token, resume_id, payload, digest, made_at, shape, *checks, is_new)
