"""The text fields of a form that was posted over HTTP."""

import math
from contextlib import suppress
from urllib.parse import parse_qsl

from python_multipart.multipart import Field, FormParser, parse_options_header

_URL_ENCODED = b"application/x-www-form-urlencoded"
# The webhook has its own limit on the body. A file must not go to the disk from a workflow.
_IN_MEMORY = {"MAX_MEMORY_FILE_SIZE": math.inf, "MAX_FIELDS": math.inf, "MAX_FIELD_SIZE": math.inf}


def read(body: bytes, content_type: str | None) -> dict[str, str]:
    kind, parameters = parse_options_header(content_type or _URL_ENCODED)
    charset = _charset(content_type, "utf-8")
    try:
        if kind.lower() == _URL_ENCODED or not body:
            if b"charset" not in parameters:
                charset = _named_in(body) or charset
            text = body.decode(charset)
            return dict(parse_qsl(text, keep_blank_values=True, encoding=charset, errors="strict"))
        if kind.lower() == b"multipart/form-data":
            return _read_parts(body, parameters.get(b"boundary"), charset)
    except (UnicodeError, LookupError):
        raise ValueError(f"The form is not text in its charset, {charset!r:.40}.") from None
    raise ValueError(f"The body is {kind.decode('latin-1')!r:.80}, and not a form.")


def _named_in(body: bytes) -> str | None:
    """A browser names its charset in the field `_charset_`, and PayPal in `charset`."""
    fields = dict(parse_qsl(body.decode("latin-1"), encoding="latin-1"))
    name = fields.get("_charset_") or fields.get("charset", "")
    with suppress(LookupError, ValueError):  # or else the field means something else
        return name if b"%=&".decode(name) == "%=&" else None
    return None


def _read_parts(body: bytes, boundary: bytes | None, charset: str) -> dict[str, str]:
    fields: list[Field] = []
    ends: list[None] = []
    parser = FormParser(
        "multipart/form-data",
        on_field=fields.append,
        on_file=None,
        on_end=lambda: ends.append(None),
        boundary=boundary,
        config=_IN_MEMORY,
    )
    parser.write(body)
    if not ends:
        raise ValueError("The form ends before its last boundary.")
    return {
        (each.field_name or b"").decode(charset): (each.value or b"").decode(
            _charset(each.content_type, charset)
        )
        for each in fields
    }


def _charset(content_type: str | None, default: str) -> str:
    return parse_options_header(content_type)[1].get(b"charset", b"").decode("latin-1") or default
