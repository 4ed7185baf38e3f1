"""Each real driver's transaction, behind one async face. A blocking one works in a thread."""

import asyncio
import inspect
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from contextvars import copy_context
from functools import partial

import asyncpg
import django
import psycopg
import sqlalchemy
from django.conf import settings
from django.db.utils import ConnectionHandler
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_async

from tests.support.databases import is_sqlite, path_of


def _engine_url(url, is_async):
    if is_sqlite(url):
        return url.replace("sqlite:", "sqlite+aiosqlite:") if is_async else url
    return url.replace("postgresql:", f"postgresql+{'asyncpg' if is_async else 'psycopg'}:")


def _options(autocommit):
    return {"poolclass": sqlalchemy.NullPool} | (
        {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
    )


@contextmanager
def _sqlite3(url, autocommit):
    level = None if autocommit else "DEFERRED"
    with (
        closing(sqlite3.connect(path_of(url), timeout=20, isolation_level=level)) as connection,
        connection,
    ):
        connection.row_factory = lambda cursor, row: {"row": row}
        yield connection, connection.execute


@contextmanager
def _psycopg(url, autocommit):
    with psycopg.connect(url, autocommit=autocommit, row_factory=dict_row) as connection:
        yield connection, connection.execute


@contextmanager
def _sqlalchemy(url, autocommit, *, kind):
    engine = sqlalchemy.create_engine(_engine_url(url, False), **_options(autocommit))
    with engine.connect() if kind == "connection" else orm.Session(engine) as opened:
        given = orm.scoped_session(lambda: opened) if kind == "scoped" else opened
        yield given, lambda text: opened.execute(sqlalchemy.text(text))
        opened.commit()


@contextmanager
def _django(url, autocommit):
    if not settings.configured:
        settings.configure()
        django.setup()
    if is_sqlite(url):
        own = {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": path_of(url),
            "OPTIONS": {"timeout": 20},
        }
    else:
        parts = sqlalchemy.make_url(url)
        own = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.database}
        own |= {"USER": parts.username, "HOST": parts.host, "PORT": parts.port}
    with closing(ConnectionHandler({"default": own})["default"]) as connection:
        connection.set_autocommit(autocommit)
        yield connection, lambda text: connection.cursor().execute(text)
        connection.commit()


@asynccontextmanager
async def _asyncpg(url, autocommit):
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(asyncpg.create_pool(url, min_size=1))
        connection = await stack.enter_async_context(pool.acquire())
        if not autocommit:
            await stack.enter_async_context(connection.transaction())
        yield connection, connection.execute


@asynccontextmanager
async def _psycopg_async(url, autocommit):
    async with await psycopg.AsyncConnection.connect(url, autocommit=autocommit) as connection:
        yield connection, connection.execute


@asynccontextmanager
async def _sqlalchemy_async(url, autocommit, *, kind):
    engine = sqlalchemy_async.create_async_engine(_engine_url(url, True), **_options(autocommit))
    async with (
        engine.connect()
        if kind == "connection"
        else sqlalchemy_async.AsyncSession(engine) as opened
    ):
        yield opened, lambda text: opened.execute(sqlalchemy.text(text))
        await opened.commit()


_ON_BOTH = {
    "django": _django,
    **{
        f"sqlalchemy_{k}": partial(_sqlalchemy, kind=k) for k in ("connection", "session", "scoped")
    },
    **{
        f"sqlalchemy_async_{k}": partial(_sqlalchemy_async, kind=k)
        for k in ("connection", "session")
    },
}
_OPENERS = {"sqlite3": _sqlite3, "psycopg": _psycopg, "psycopg_async": _psycopg_async} | _ON_BOTH
_OPENERS["asyncpg"] = _asyncpg
# Each driver, with the fixture of each database that it can reach.
DRIVERS = [(name, "other_sqlite") for name in ("sqlite3", *_ON_BOTH)]
DRIVERS += [(name, "other_postgres") for name in _OPENERS if name != "sqlite3"]


class Transaction:
    def __init__(self, connection, execute, thread):
        self.connection, self.execute_here, self._thread = connection, execute, thread

    async def call(self, function, *args, **kwargs):
        """Checks that it must be awaited on an async connection, and on no other."""
        if self._thread is None:
            return await function(*args, **kwargs)
        work = partial(copy_context().run, function, *args, **kwargs)
        value = await asyncio.wrap_future(self._thread.submit(work))
        assert not inspect.isawaitable(value)
        return value

    async def execute(self, text):
        await self.call(self.execute_here, text)


@asynccontextmanager
async def transaction(url, driver=None, *, autocommit=False):
    """It commits, unless the block raises."""
    manager = _OPENERS[driver or ("sqlite3" if is_sqlite(url) else "asyncpg")](url, autocommit)
    if hasattr(manager, "__aenter__"):
        async with manager as opened:
            yield Transaction(*opened, None)
        return
    with ThreadPoolExecutor(1) as thread:
        opened = await asyncio.wrap_future(thread.submit(manager.__enter__))
        try:
            yield Transaction(*opened, thread)
        except BaseException as error:
            await asyncio.wrap_future(thread.submit(manager.__exit__, type(error), error, None))
            raise
        await asyncio.wrap_future(thread.submit(manager.__exit__, None, None, None))


async def sql(url, text):
    """Plain SQL, in which the outbox's tables are spelt as on PostgreSQL."""
    if is_sqlite(url):

        def run():
            with closing(
                sqlite3.connect(path_of(url), timeout=20, isolation_level=None)
            ) as connection:
                return connection.execute(text.replace("tarry.", "tarry_")).fetchall()

        return await asyncio.to_thread(run)
    connection = await asyncpg.connect(url)
    try:
        return [tuple(row) for row in await connection.fetch(text)]
    finally:
        await connection.close()
