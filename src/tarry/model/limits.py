"""The stated limits, and the checks that callers' text passes before it is queued."""

from collections.abc import Mapping

from tarry.errors import LimitError, UsageError

VALUE_BYTES = 64 * 2**20
VALUE_DEPTH = 100
NAME_BYTES = 1024
LOG_EVENTS = 1_000_000
LOG_EVENTS_WARNING = 100_000
LOG_BYTES_WARNING = 64 * 2**20
UNTAKEN_PAYLOADS = 100_000
UNTAKEN_BYTES = 2**30
BACKFILL_TICKS = 100_000
ATTRIBUTES = 64
ATTRIBUTE_KEY_CHARACTERS = 256
ATTRIBUTE_VALUE_BYTES = 256


def text_size(what: str, text: object) -> int:
    """The size in UTF-8 of text that every store can hold."""
    if not isinstance(text, str):
        raise UsageError(f"The {what} must be a str, not {type(text).__name__}.")
    if "\0" in text:
        raise LimitError(f"The {what} may hold any character but NUL.")
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise LimitError(f"The {what} must be UTF-8, and holds a lone surrogate.") from None


def check_name(what: str, name: str) -> str:
    """Checks a token, a resume id, a start key or the like, and returns it as a plain str."""
    size = text_size(what, name)
    if not 1 <= size <= NAME_BYTES:
        problem = "is empty (0 bytes)" if size == 0 else f"has {size:,} bytes"
        raise LimitError(f"The {what} {problem}; the limit is 1 to {NAME_BYTES:,} bytes of UTF-8.")
    return str.__str__(name)


def as_attributes(given: Mapping[str, str] | None) -> dict[str, str]:
    """Attributes as a caller gives them, where None is no value."""
    if not isinstance(given, Mapping | None):
        raise UsageError(f"The attributes must be a mapping, not {type(given).__name__}.")
    for key, value in (given or {}).items():
        text_size(f"value of the attribute {key!r}", value)
    return dict(given or {})


def check_attributes(changes: Mapping[str, str | None], *, allow_reserved: bool = False) -> None:
    for key, value in changes.items():
        text_size("attribute key", key)
        if not 1 <= len(key) <= ATTRIBUTE_KEY_CHARACTERS:
            raise LimitError(
                f"An attribute key has {len(key):,} characters; "
                f"the limit is 1 to {ATTRIBUTE_KEY_CHARACTERS}."
            )
        if key.startswith("$") and not allow_reserved:
            raise UsageError(f"The attribute key {key!r} is reserved, as it starts with '$'.")
        size = 0 if value is None else text_size(f"value of the attribute {key!r}", value)
        if size > ATTRIBUTE_VALUE_BYTES:
            raise LimitError(
                f"The value of the attribute {key!r} has {size:,} bytes; "
                f"the limit is {ATTRIBUTE_VALUE_BYTES}."
            )
    check_attribute_count(sum(value is not None for value in changes.values()))


def check_attribute_count(count: int) -> None:
    if count > ATTRIBUTES:
        raise LimitError(f"The run would have {count} attributes; the limit is {ATTRIBUTES}.")


def check_untaken(count: int, size: int) -> None:
    if count > UNTAKEN_PAYLOADS or size > UNTAKEN_BYTES:
        raise LimitError(
            f"{count:,} payloads of {size:,} bytes would be waiting to be taken; "
            f"the limit is {UNTAKEN_PAYLOADS:,} payloads or {UNTAKEN_BYTES:,} bytes."
        )


def check_log_length(events: int) -> None:
    if events > LOG_EVENTS:
        raise LimitError(
            f"The run's log would have {events:,} events; the limit is {LOG_EVENTS:,}. "
            "Start a fresh log with tarry.continue_as_new()."
        )
