"""An outbox as workers and commands reach it. Each statement is a transaction of its own."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import suppress
from itertools import starmap
from typing import Any

from tarry.errors import SerializationError, StoreError
from tarry.model import bounds
from tarry.model.charter import Charter
from tarry.store.failures import UnavailableError
from tarry.store.outbox import entries, tables
from tarry.store.outbox.entries import Entry
from tarry.store.rows import Values
from tarry.store.secrecy.keys import Keys, MissingKeyError
from tarry.store.sql import Dialect, as_list, numbered, page

_NOT_TEXT = {"id": "BIGINT", "message": "BYTEA"}
# SQLite lets any column hold any type.
_COLUMNS = ", ".join(
    f"CAST({column} AS {_NOT_TEXT.get(column, 'TEXT')}) AS {column}_read"
    for column in Entry._fields
)
_SIZE = " + ".join(
    f"coalesce(octet_length({column}), 0)"
    for column in ("message", "CAST(arguments AS TEXT)", "CAST(payload AS TEXT)")
)
# PostgreSQL would make a join of `IN`, in square time if the table was empty when last analysed.
_AMONG = {
    "sqlite": "IN (SELECT CAST(value AS {kind}) FROM json_each(:{name}))",
    "postgres": "= ANY(ARRAY(SELECT CAST(value AS {kind}) FROM json_each(:{name})))",
}
_NAMED = "id || ' ' || uid"
_FEW_ROWS = 16  # of any size


class LockedError(UnavailableError):
    """One of the application's transactions has the whole database just now."""


class ServesAnotherError(StoreError):
    pass


class Outbox:
    name: str  # safe to show
    dialect: Dialect
    poll_seconds = 0.1
    on_ring: Callable[[], None] | None = None  # if set, it is called once an entry may have come

    async def _execute(self, text: str, arguments: list[Any]) -> list[Values]:
        raise NotImplementedError

    async def _create(self) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError

    async def _run(self, statement: str, /, **parameters: Any) -> list[Values]:
        text, names = numbered(tables.in_dialect(statement, self.dialect), self.dialect)
        return await self._execute(text, [parameters[name] for name in names])

    def _among(self, name: str, kind: str = "TEXT") -> str:
        return _AMONG[self.dialect].format(name=name, kind=kind)

    async def exists(self) -> bool:
        return bool(await self._run(tables.EXIST[self.dialect]))

    async def join(self, charter: Charter, keys: Keys, new_id: str) -> str:
        """Makes it that store's, and gives its own id. It writes only what is missing."""
        if not await self.exists():
            await self._create()
        key_ids = " ".join(key.id for key in keys)  # that a writer may use
        while not (found := await self._served()):
            await self._run(
                "INSERT INTO tarry.outbox_store VALUES (1, :id, :store, '') ON CONFLICT DO NOTHING",
                id=new_id,
                store=charter.id,
            )
        own_id, _, earlier_ids = found
        self._check_serves(charter, found)
        if earlier_ids != key_ids:
            await self._run("UPDATE tarry.outbox_store SET key_ids = :key_ids", key_ids=key_ids)
        unreadable = f"refusal LIKE '{MissingKeyError.__name__}:%'"
        readable = [
            each.name async for each in self.entries(unreadable) if keys.key_of(each.message or b"")
        ]
        if readable:
            await self.retry(readable)
        return str(own_id)

    async def _served(self) -> Values | None:
        rows = await self._run("SELECT outbox_id, store_id, key_ids FROM tarry.outbox_store")
        return rows[0] if rows else None

    def _check_serves(self, charter: Charter, found: Values) -> None:
        if found[1] != charter.id:
            table = tables.in_dialect("tarry.outbox_store", self.dialect)
            raise ServesAnotherError(
                f"The outbox in {self.name} serves another store. If that store is no more, "
                f"give it to this one with: DELETE FROM {table}"
            )

    async def id_for(self, charter: Charter) -> str | None:
        """None if it serves no store yet. It refuses a store that it does not serve."""
        if (found := await self._served()) is None:
            return None
        self._check_serves(charter, found)
        return str(found[0])

    async def has_entries(self) -> bool:
        return bool(await self._run("SELECT 1 FROM tarry.outbox LIMIT 1"))

    async def _page(self, which: str, limit: int, **parameters: Any) -> list[Entry]:
        query = page(_COLUMNS, "outbox", which, key="id", size=_SIZE)
        rows = await self._run(query, limit=limit, bytes=bounds.BATCH_BYTES, **parameters)
        return [*starmap(Entry, rows)]

    async def waiting(self, limit: int, but_for: Collection[str] = ()) -> list[Entry]:
        """The first that are there now. One that commits later may come before them."""
        if not but_for:
            return await self._page("refusal IS NULL", limit)
        which = f"refusal IS NULL AND NOT ({_NAMED} {self._among('names')})"
        return await self._page(which, limit, names=as_list(but_for))

    async def entries(self, which: str = "refusal IS NOT NULL") -> AsyncIterator[Entry]:
        after, which = -(2**63), f"{which} AND id > :after"
        while found := await self._page(which, bounds.OUTBOX_ENTRIES, after=after):
            for entry in found:
                yield entry
            after = found[-1].id

    async def settle(self, verdicts: Mapping[str, str | None]) -> None:
        """Deletes the entries that were delivered, and gives the others their reasons."""
        by_verdict: dict[str | None, list[str]] = {}
        for name, refusal in verdicts.items():
            by_verdict.setdefault(refusal, []).append(name)
        for refusal, names in by_verdict.items():
            await self._change(
                "DELETE FROM tarry.outbox"
                if refusal is None
                else "UPDATE tarry.outbox SET refusal = :refusal",
                names,
                refusal=refusal,
            )

    async def retry(self, names: list[str]) -> None:
        await self._change("UPDATE tarry.outbox SET refusal = NULL", names)

    async def _change(self, statement: str, names: list[str], **parameters: Any) -> None:
        which = f"id {self._among('ids', 'BIGINT')} AND {_NAMED} {self._among('names')}"
        await self._run(
            f"{statement} WHERE {which}",
            ids=as_list(name.partition(" ")[0] for name in names),
            names=as_list(names),
            **parameters,
        )

    # The records of `tarry.once`.

    async def runs_with_records(self) -> AsyncIterator[list[str]]:
        after = ""
        while rows := await self._run(
            "SELECT DISTINCT run_id FROM tarry.once WHERE run_id > :after "
            "ORDER BY run_id LIMIT :limit",
            after=after,
            limit=bounds.LISTING_PAGE_ROWS,
        ):
            yield [run_id for (run_id,) in rows]
            after = rows[-1][0]

    async def forget(self, run_ids: list[str]) -> None:
        statement = f"DELETE FROM tarry.once WHERE run_id {self._among('runs')}"
        await self._run(statement, runs=as_list(run_ids))

    async def rewrite(self, keys: Keys) -> int:
        """Encrypts with the first key all that tarry's own calls have written with any other."""

        async def again(statement: str, old: bytes, *place: str, **where: Any) -> bool:
            if is_older := not old.startswith(keys[0].prefix):
                new = entries.encrypted(keys, entries.decrypted(keys, old, *place), *place)
                await self._run(statement, new=new, **where)
            return is_older

        count = 0
        async for entry in self.entries("message IS NOT NULL"):
            statement = "UPDATE tarry.outbox SET message = :new WHERE id = :id AND uid = :uid"
            with suppress(MissingKeyError, SerializationError):  # it is, or will be, refused
                message, uid = entry.message or b"", entry.uid
                count += await again(statement, message, uid, id=entry.id, uid=uid)
        key, given = "(run_id, step_id, name)", "(:run_id, :step_id, :name)"
        last = dict.fromkeys(("run_id", "step_id", "name"), "")
        while rows := await self._run(
            f"SELECT run_id, step_id, name, result FROM tarry.once WHERE {key} > {given} "
            f"AND result IS NOT NULL ORDER BY run_id, step_id, name LIMIT {_FEW_ROWS}",
            **last,
        ):
            for run_id, step_id, name, result in rows:
                last = {"run_id": run_id, "step_id": step_id, "name": name}
                statement = f"UPDATE tarry.once SET result = :new WHERE {key} = {given}"
                count += await again(statement, result, step_id, name, **last)
        return count
