"""An application's own database connection, of any kind, behind one small interface.

None of their libraries is imported until a connection of that library is at hand.
"""

import re
import sqlite3
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, TypeVar

from tarry.errors import StoreError, UsageError
from tarry.store.outbox import tables
from tarry.store.sql import DIALECTS, PARAMETER, Dialect, numbered

T = TypeVar("T")
Parameters = dict[str, Any]
_NO_TABLE = re.compile(r'no such table: tarry_|relation "tarry\.\w+" does not')


class Statement(NamedTuple):
    """Its answer is the rows of a SELECT, or else how many it changed, or -1 if unknown."""

    text: str
    parameters: Parameters


# What to do on a connection, blocking or not. It also yields functions, to have them called.
Script = Generator[Statement | Callable[[], Any], Any, T]


class Driver(NamedTuple):
    dialect: Dialect
    is_async: bool
    execute: Callable[[str, Parameters], Any]
    commits_at_once: Callable[[], Any]  # it is in autocommit, with no transaction open

    def run(self, script: Script[T]) -> T | Awaitable[T]:
        return self._run_async(script) if self.is_async else self._run_blocking(script)

    def _do(self, asked: Statement | Callable[[], Any]) -> Any:
        if not isinstance(asked, Statement):
            return asked()
        return self.execute(tables.in_dialect(asked.text, self.dialect), asked.parameters)

    def _run_blocking(self, script: Script[T]) -> T:
        go_on, answer = script.send, None
        while True:
            try:
                asked = go_on(answer)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
            try:
                go_on, answer = script.send, self._do(asked)
            except BaseException as error:
                go_on, answer = script.throw, _explained(asked, error)

    async def _run_async(self, script: Script[T]) -> T:
        go_on, answer = script.send, None
        while True:
            try:
                asked = go_on(answer)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
            try:
                answer = self._do(asked)
                go_on, answer = (
                    script.send,
                    await answer if isinstance(answer, Awaitable) else answer,
                )
            except BaseException as error:
                go_on, answer = script.throw, _explained(asked, error)


def _explained(asked: object, error: BaseException) -> Any:
    if not (isinstance(asked, Statement) and _NO_TABLE.search(str(error))):
        return error
    explained = StoreError(
        "This database has no outbox. Start a worker with outboxes=[its URL] or --outbox, which "
        "makes one, or run there what `tarry outbox sql` prints."
    )
    explained.__cause__ = error
    return explained


def driver_for(connection: Any) -> Driver:
    for kind in type(connection).__mro__:
        make = _BY_PACKAGE.get(kind.__module__.partition(".")[0])
        if make is not None and (driver := make(connection)) is not None:
            return driver
    raise UsageError(
        f"{type(connection).__name__} is not a connection that tarry can write to. Pass the one "
        "that has your transaction: of asyncpg, psycopg 3 or sqlite3, a SQLAlchemy Session or "
        "Connection, or Django's `connection`."
    )


def _dialect(name: str) -> Dialect:
    if name not in DIALECTS:
        raise UsageError(f"An outbox needs PostgreSQL or SQLite, and this database is {name}.")
    return DIALECTS[name]


def _answer_of(cursor: Any, text: str) -> Any:
    return cursor.fetchall() if text.startswith("SELECT") else cursor.rowcount


def _sqlite3(connection: Any) -> Driver | None:
    def execute(text: str, parameters: Parameters) -> Any:
        cursor = connection.cursor()
        cursor.row_factory = None
        return _answer_of(cursor.execute(text, parameters), text)

    def commits_at_once() -> bool:
        is_set = connection.isolation_level is None or getattr(connection, "autocommit", 0) is True
        return is_set and not connection.in_transaction

    is_one = isinstance(connection, sqlite3.Connection)
    return Driver("sqlite", False, execute, commits_at_once) if is_one else None


def _asyncpg(connection: Any) -> Driver | None:
    async def execute(text: str, parameters: Parameters) -> Any:
        text, names = numbered(text, "postgres")
        if text.startswith("SELECT"):
            return await connection.fetch(text, *map(parameters.get, names))
        return int((await connection.execute(text, *map(parameters.get, names))).split()[-1])

    if not hasattr(connection, "is_in_transaction"):
        return None
    return Driver("postgres", True, execute, lambda: not connection.is_in_transaction())


def _psycopg(connection: Any) -> Driver | None:
    import psycopg

    def execute(text: str, parameters: Parameters) -> Any:
        with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            return _answer_of(cursor.execute(PARAMETER.sub(r"%(\1)s", text), parameters), text)

    async def execute_async(text: str, parameters: Parameters) -> Any:
        async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            await cursor.execute(PARAMETER.sub(r"%(\1)s", text), parameters)
            return await cursor.fetchall() if text.startswith("SELECT") else cursor.rowcount

    def commits_at_once() -> bool:
        is_idle = connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        return bool(connection.autocommit and is_idle)

    if not isinstance(connection, psycopg.BaseConnection):
        return None
    is_async = isinstance(connection, psycopg.AsyncConnection)
    return Driver("postgres", is_async, execute_async if is_async else execute, commits_at_once)


def _sqlalchemy(given: Any) -> Driver | None:
    import sqlalchemy

    target = given() if hasattr(given, "session_factory") else given  # a scoped session
    if not hasattr(target, "in_transaction"):
        return None
    is_async, is_session = hasattr(target, "run_sync"), hasattr(target, "get_bind")

    def on_its_connection(work: Callable[[Any], Any]) -> Any:
        def blocking(plain: Any) -> Any:
            return work(plain.connection() if is_session else plain)

        return target.run_sync(blocking) if is_async else blocking(target)

    def execute(text: str, parameters: Parameters) -> Any:
        statement = sqlalchemy.text(text)
        return on_its_connection(lambda it: _answer_of(it.execute(statement, parameters), text))

    def commits_at_once(connection: Any) -> bool:
        pooled = connection.connection
        connection.execute(sqlalchemy.text("SELECT 1"))  # a `begin` event may open a transaction
        is_open = getattr(pooled.driver_connection, "in_transaction", False)
        return not is_open and connection.dialect.detect_autocommit_setting(pooled.dbapi_connection)

    try:
        dialect = _dialect((target.get_bind() if is_session else target).dialect.name)
    except sqlalchemy.exc.UnboundExecutionError:
        raise UsageError(
            "This session has no one database. Pass its connection to the one with the outbox: "
            "session.connection(bind_arguments={'mapper': YourModel})."
        ) from None
    return Driver(dialect, is_async, execute, lambda: on_its_connection(commits_at_once))


def _django(connection: Any) -> Driver | None:
    def execute(text: str, parameters: Parameters) -> Any:
        with connection.cursor() as cursor:
            cursor.execute(
                PARAMETER.sub("%s", text), [*map(parameters.get, PARAMETER.findall(text))]
            )
            return _answer_of(cursor, text)

    if not hasattr(connection, "in_atomic_block"):
        return None
    return Driver(_dialect(connection.vendor), False, execute, lambda: connection.get_autocommit())


_BY_PACKAGE: dict[str, Callable[[Any], Driver | None]] = {
    "sqlite3": _sqlite3,
    "asyncpg": _asyncpg,
    "psycopg": _psycopg,
    "sqlalchemy": _sqlalchemy,
    "django": _django,
}
