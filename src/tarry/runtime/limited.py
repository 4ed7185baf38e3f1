"""Which limit a step or a workflow is under, and which value of it a call has."""

import enum
import inspect
from collections.abc import Callable
from typing import Any
from uuid import UUID

from tarry.codec.signature import VARIADIC, Signature
from tarry.errors import FatalError, UsageError
from tarry.model import limits
from tarry.model.ids import short_hash
from tarry.model.permits import Claim, Terms, parse_terms

Per = str | Callable[..., object]


class LimitSpec:
    def __init__(self, name: str, terms: Terms) -> None:
        self.name, self.terms = name, terms


class Limited:
    def __init__(self, limit: LimitSpec, per: Per | None, signature: Signature) -> None:
        self.name, self.terms = limit.name, limit.terms
        self._signature = signature
        self._key_of = None if per is None else _reader(per, signature)
        self.outline = f"{limit.name} {_outline(per)}"

    def claim(self, arguments: Callable[[], dict[str, Any]]) -> Claim:
        """It runs the user's `per`, which may raise."""
        if self._key_of is None:
            return Claim(self.name, None, self.terms)
        parameters = self._signature.parameters.values()
        defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }
        try:
            value = self._key_of(defaults | arguments())
        except (Exception, KeyboardInterrupt):
            raise
        except BaseException as error:  # such as SystemExit, which would end the worker
            raise FatalError(f"The per of {self._signature.name} raised {error!r}.") from None
        return Claim(self.name, as_text(f"per of {self._signature.name}", value), self.terms)


def _outline(per: Per | None) -> object:
    """What it reads, in terms that outlast an edit nearby and a new Python."""
    if (code := getattr(per, "__code__", None)) is None:
        return per if isinstance(per, str | None) else getattr(per, "__name__", type(per).__name__)
    constants = [each for each in code.co_consts if isinstance(each, str | int)]
    return code.co_varnames, code.co_names, constants


def manner_of(workflow: str, step: str, queue: str, limit: Limited | None) -> str:
    """Work that waits in another manner than today's code says is queued anew."""
    return short_hash(repr((workflow, step, queue, limit and limit.outline)))


def as_text(what: str, value: object) -> str:
    """An id is the same value whether it comes as a number, a UUID, an enum or text."""
    plain = value.value if isinstance(value, enum.Enum) else value
    if not isinstance(plain, str | int | UUID):
        raise UsageError(f"The {what} must give text or an id, not {type(plain).__name__}.")
    text = str.__str__(plain) if isinstance(plain, str) else str(plain)
    return text and limits.check_name(what, text)


def limited(
    own_name: str,
    signature: Signature,
    terms: tuple[int | None, str | None],
    per: Per | None,
    shared: LimitSpec | None = None,
) -> Limited | None:
    own, name = parse_terms(*terms), signature.name
    if shared is not None and not isinstance(shared, LimitSpec):
        raise UsageError(f"limit takes a tarry.Limit, not {shared!r:.80}.")
    if shared is not None and own != Terms():
        raise UsageError(f"{name} has limit=, so give concurrency and rate to that Limit instead.")
    if shared is not None or own != Terms():
        return Limited(shared or LimitSpec(own_name, own), per, signature)
    if per is not None:
        raise UsageError(f"{name} has per=, and no limit for it. Give it concurrency= or rate=.")
    return None


def _reader(per: Per, signature: Signature) -> Callable[[dict[str, Any]], object]:
    names = [name for name, each in signature.parameters.items() if each.kind not in VARIADIC]
    has = f"{signature.name}({', '.join(signature.parameters)})"
    if isinstance(per, str):
        if per not in names:
            raise UsageError(f"per={per!r:.80} is no parameter of {has}.")
        return lambda named: named[per]
    if not callable(per) or inspect.iscoroutinefunction(per):
        raise UsageError(f"per takes a parameter's name or a plain function, not {per!r:.80}.")
    wants = Signature.of(per, "per", {})
    kinds = {each.kind for each in wants.parameters.values()}
    shared = [name for name in names if name in wants.parameters]
    by_name = names if inspect.Parameter.VAR_KEYWORD in kinds else shared
    if shared and wants.binds((), dict.fromkeys(by_name)):
        return lambda named: per(**{name: named[name] for name in by_name if name in named})
    args, kwargs = signature.arrange(dict.fromkeys(names))
    if not (wants.binds(args, kwargs) or len(names) < len(signature.parameters)):
        takes = ", ".join(wants.parameters)
        raise UsageError(f"per is given the arguments of {has}, and it takes ({takes}).")

    def by_place(named: dict[str, Any]) -> object:
        args, kwargs = signature.arrange(named)
        return per(*args, **kwargs)

    return by_place
