"""Writes to an application's database that a step commits once, however often it is attempted."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tarry.client import connection as clients
from tarry.client.drivers import Driver, Script, Statement, driver_for
from tarry.codec.typed import Codec, codec_for
from tarry.errors import ContextError, FatalError, UsageError
from tarry.model import limits
from tarry.runtime.current import StepScope, body_or_none, step_scope
from tarry.store.outbox import entries

_THE_RECORD = "run_id = :run_id AND step_id = :step_id AND name = :name"
_OWN_RECORD = f"{_THE_RECORD} AND writer = :writer"
_READ = f"SELECT writer = :writer, result FROM tarry.once WHERE {_THE_RECORD}"
_CLAIM = (
    "INSERT INTO tarry.once (run_id, step_id, name, writer) "
    "VALUES (:run_id, :step_id, :name, :writer) ON CONFLICT DO NOTHING"
)


def once(connection: Any, name: str, function: Callable[[], Any], type: Any = None) -> Any:
    """Calls `function`, and records its result in the connection's transaction.

    If an earlier attempt of this step committed that name, it gives that result instead. It is
    awaited on an async connection.
    """
    if body_or_none() or (scope := step_scope.get()) is None:
        raise ContextError("tarry.once() works only in a step.")
    limits.check_name("name", name)
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        raise UsageError("once() takes a function of no arguments, and calls it itself.")
    driver = driver_for(connection)
    return driver.run(_once(driver, scope, name, function, codec_for(type)))


def _once(
    driver: Driver, scope: StepScope, name: str, function: Callable[[], Any], codec: Codec
) -> Script[Any]:
    what = f"the result of once({name!r}), whose annotation is its type=,"
    if (yield driver.commits_at_once):
        raise UsageError("tarry.once() needs an open transaction, and this connection autocommits.")
    if not scope.run_id:  # a step that is called plainly has no attempts
        return codec.decode(codec.encode((yield from _call(driver, function)), what), what)
    used = scope.once_names = scope.once_names or set()
    if name in used:
        raise UsageError(
            f"This attempt has already used once({name!r}). Give different writes different names. "
            "To try a transaction again, keep the name, and let its error retry the step."
        )
    used.add(name)
    try:
        return codec.decode(
            (yield from _recorded(driver, scope, name, function, codec, what)), what
        )
    except BaseException:
        used.discard(name)
        raise


def _recorded(
    driver: Driver,
    scope: StepScope,
    name: str,
    function: Callable[[], Any],
    codec: Codec,
    what: str,
) -> Script[bytes]:
    keys = clients.keys_at_hand()
    record = {"run_id": scope.run_id, "step_id": scope.step_id, "name": name}
    record["writer"] = os.urandom(8).hex()
    yield Statement(_CLAIM, record)  # here an overlapping attempt waits
    ((is_own, stored),) = yield Statement(_READ, record)
    if not is_own and stored is None:
        raise FatalError(
            f"The function of once({name!r}) committed in an earlier attempt, and gave no result. "
            "It may have done only part of its work. Commit after once() has returned."
        )
    if not is_own:
        return entries.decrypted(keys, bytes(stored), scope.step_id, name)
    try:
        result = codec.encode((yield from _call(driver, function)), what)
    except Exception:
        with suppress(Exception):  # the caller may commit all the same, if it still can
            yield Statement(f"DELETE FROM tarry.once WHERE {_OWN_RECORD}", record)
        raise
    changed = yield Statement(
        f"UPDATE tarry.once SET result = :result WHERE {_OWN_RECORD}",
        record | {"result": entries.encrypted(keys, result, scope.step_id, name)},
    )
    if changed != 1 and not any(is_own for is_own, _ in (yield Statement(_READ, record))):
        raise UsageError(
            f"The function of once({name!r}) rolled the transaction back, and the record with it. "
            "Commit nothing now. To recover from an error there, use a savepoint."
        )
    return result


def _call(driver: Driver, function: Callable[[], Any]) -> Script[Any]:
    if inspect.iscoroutine(value := (yield function)) and not driver.is_async:
        value.close()
        raise UsageError("On a blocking connection, once() takes a plain function.")
    return value
