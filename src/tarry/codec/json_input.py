"""JSON that an operator gives. What has two readings is refused."""

import json
import math
from decimal import Decimal
from typing import Any, NoReturn

from tarry.errors import LimitError, UsageError
from tarry.model import limits


class Written(float):
    """A number with its text, until it is known whether a Decimal is meant."""

    def __init__(self, text: str) -> None:
        _float(text)
        self.text = text


def parse(text: str | bytes, *, keeps_digits: bool = False) -> Any:
    number = Written if keeps_digits else _float
    try:
        return json.loads(
            text, object_pairs_hook=_object, parse_constant=_constant, parse_float=number
        )
    except UsageError:
        raise
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise UsageError("The JSON is empty.") from None
        where = f"line {error.lineno}, column {error.colno}"
        near = error.doc[error.pos : error.pos + 20]
        found = f"at {near!r}" if near else "where it ends"
        raise UsageError(f"The JSON is broken at {where}, {found}: {error.msg}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"The JSON is not UTF-8, at byte {error.start}. Save it so.") from None
    except ValueError:
        raise UsageError("The JSON holds a whole number with too many digits.") from None
    except RecursionError:
        raise LimitError(f"The JSON is nested more than {limits.VALUE_DEPTH} deep.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"The JSON gives the key {key!r:.80} twice in one object.")
        found[key] = value
    return found


def _constant(word: str) -> NoReturn:
    raise UsageError(f"The JSON holds {word}, which is not a JSON number.")


def _float(text: str) -> float:
    number = float(text)
    # 17 digits are how some programs print a float, so those lose nothing.
    spellings = (Decimal(repr(number)), Decimal(f"{number:.17g}"))
    if not math.isfinite(number) or Decimal(text) not in spellings:
        raise UsageError(
            f"The JSON holds the number {text:.40}, which a float would change to {number!r}. "
            "For a Decimal, write it in quotes."
        )
    return number
