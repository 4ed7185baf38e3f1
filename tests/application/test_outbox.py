"""An entry takes effect once if its transaction commits, and never otherwise."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

import asyncpg
import pytest
from sqlalchemy import orm

import tarry
from tarry.model import bounds
from tarry.model.charter import Charter
from tarry.store.locations import other_outboxes
from tarry.store.outbox.database import Outbox
from tarry.store.secrecy.keys import NO_KEYS, new_key
from tarry.testing import Environment
from tests.application import shop
from tests.application.drivers import DRIVERS, sql, transaction
from tests.application.shop import Paid, all_runs, bill, collect, until_delivered
from tests.support import postgres
from tests.support.commands import Tarry
from tests.support.databases import is_sqlite, path_of, refuse_rows
from tests.support.page import Html, mounted
from tests.support.waiting import result, until, until_logged


@pytest.fixture
def serving(store, database):
    return lambda **more: tarry.Worker(shop.wf, store, outboxes=[database], grace=0, **more)


async def write(database, *calls, **options):
    """Each is the name of one of the outbox's calls, and then its arguments."""
    async with transaction(database) as it:
        outbox = tarry.outbox(it.connection, **options)
        return [await it.call(getattr(outbox, name), *arguments) for name, *arguments in calls]


async def results(workflow=None):
    return [await result(tarry.get_run(info.run_id)) for info in await all_runs(workflow)]


async def refusals(database):
    await until_delivered(database)
    return [
        reason for (reason,) in await sql(database, "SELECT refusal FROM tarry.outbox ORDER BY id")
    ]


@pytest.mark.parametrize(("driver", "kind"), DRIVERS)
async def test_each_driver_starts_and_posts_only_with_its_commit(
    request, sqlite_store, driver, kind
):
    database = request.getfixturevalue(kind)
    async with tarry.Worker(shop.wf, sqlite_store, outboxes=[database]):
        with suppress(LookupError):
            async with transaction(database, driver) as it:
                await it.call(tarry.outbox(it.connection).start, bill, 1)
                raise LookupError
        async with transaction(database, driver) as it:
            outbox = tarry.outbox(it.connection)
            run_id = await it.call(outbox.start, collect, "t", count=1)
            assert await it.call(outbox.post, Paid(5), "t") is None
            assert await it.call(outbox.start, bill.with_options(key="k"), 2) is None
        await until_delivered(database)
        assert await results() == [[5], "2 EUR"]
        assert (await all_runs())[0].run_id == run_id


@pytest.mark.parametrize(("driver", "kind"), DRIVERS)
async def test_application_that_is_killed_has_a_run_for_each_order(
    request, sqlite_store, driver, kind
):
    database = request.getfixturevalue(kind)
    await sql(database, "CREATE TABLE orders (id INTEGER)")
    async with tarry.Worker(shop.wf, sqlite_store, outboxes=[database]):
        for order, moment in enumerate(["before", "after"]):
            assert await shop.in_a_process(shop.order_and_die, database, driver, order, moment)
        await until_delivered(database)
        assert (await sql(database, "SELECT * FROM orders"), await results()) == ([(1,)], ["1 EUR"])


async def test_worker_that_is_killed_in_mid_delivery_doubles_nothing(serving, store, database):
    count = 2 * bounds.OUTBOX_ENTRIES + 50
    async with serving():
        pass
    await write(database, *(("start", bill, n) for n in range(count)))
    assert await shop.in_a_process(shop.deliver_and_die, store, database)
    async with tarry.connect(store):
        delivered = await all_runs()
        assert len(delivered) + len(await sql(database, "SELECT 1 FROM tarry.outbox")) > count
        last = tarry.get_run(delivered[-1].run_id)
        with suppress(tarry.EntityConflictError):
            await last.terminate()
        await last.delete()  # so only the verdict tells that its entry is done with
    async with serving():
        await until_delivered(database)
        ids = {info.run_id for info in await all_runs()}
        assert (len(ids), last.run_id in ids) == (count - 1, False)


async def test_own_postgres_database_needs_no_setting_and_no_worker_first(blank_postgres):
    async with tarry.connect(blank_postgres):
        pass
    (run_id,) = await write(blank_postgres, ("start", bill, 7))
    async with tarry.Worker(shop.wf, blank_postgres, outboxes=[blank_postgres]) as worker:
        await until_delivered(blank_postgres)
        assert await result(tarry.get_run(run_id)) == "7 EUR"
        worker.store.backend.outbox.poll_seconds = 1000  # so only a notification can wake it
        worker.supervisor.look_now()
        await until(lambda: not worker.supervisor.is_looking_for_work)
        await write(blank_postgres, ("start", bill, 8))
        await until_delivered(blank_postgres)


async def test_outbox_behind_a_pooler_is_polled(pgbouncer):
    async with tarry.Worker(shop.wf, pgbouncer):
        await sql(
            pgbouncer,
            """INSERT INTO tarry.outbox (workflow, arguments) VALUES ('bill', '{"order": 1}')""",
        )
        assert await until(results) == ["1 EUR"]


async def test_entries_go_in_order_past_every_batch_among_several_workers(
    serving, database, monkeypatch
):
    monkeypatch.setattr(bounds, "OUTBOX_ENTRIES", 7)
    async with serving(), serving(), serving():
        run = await tarry.start(collect, "t", 120)
        for first in range(0, 120, 30):
            await write(database, *(("post", Paid(n), "t") for n in range(first, first + 30)))
        assert await result(run) == [*range(120)]


async def test_entry_that_commits_late_is_found_and_holds_nothing_up(sqlite_store, other_postgres):
    async with tarry.Worker(shop.wf, sqlite_store, outboxes=[other_postgres]):
        pass
    async with transaction(other_postgres) as slow:
        await tarry.outbox(slow.connection).start(bill, 1)
        async with tarry.Worker(shop.wf, sqlite_store, outboxes=[other_postgres]):
            await write(other_postgres, ("start", bill, 2))
            assert await until(results) == ["2 EUR"]
    async with tarry.Worker(shop.wf, sqlite_store, outboxes=[other_postgres]):
        await until_delivered(other_postgres)
        assert await results() == ["2 EUR", "1 EUR"]


async def test_open_sqlite_transaction_holds_up_no_entry(store, other_sqlite, monkeypatch):
    monkeypatch.setattr(bounds, "OUTBOX_ENTRIES", 3)
    async with tarry.Worker(shop.wf, store, outboxes=[other_sqlite]):
        pass
    await write(other_sqlite, *(("start", bill, n) for n in range(10)))
    async with transaction(other_sqlite) as slow:
        await slow.call(tarry.outbox(slow.connection).start, bill, 10)
        async with tarry.Worker(shop.wf, store, outboxes=[other_sqlite]):

            async def all_ten():
                return len(await all_runs()) == 10

            await until(all_ten)
    async with tarry.Worker(shop.wf, store, outboxes=[other_sqlite]):
        await until_delivered(other_sqlite)
        assert await results() == [f"{n} EUR" for n in range(11)]


async def test_batch_that_a_paused_worker_read_is_void(serving, database, monkeypatch):
    has_read, go_on, waiting = asyncio.Event(), asyncio.Event(), Outbox.waiting

    async def pause_after_the_first(self, *args, **kwargs):
        if (found := await waiting(self, *args, **kwargs)) and not has_read.is_set():
            has_read.set()
            await go_on.wait()
        return found

    monkeypatch.setattr(Outbox, "waiting", pause_after_the_first)
    async with serving():
        (run_id,) = await write(database, ("start", bill, 1))
        await has_read.wait()
        async with serving():
            await until_delivered(database)
            await result(tarry.get_run(run_id))
            await tarry.get_run(run_id).delete()
        go_on.set()
        await write(database, ("start", bill, 2))
        await until_delivered(database)
        assert await results() == ["2 EUR"]


async def test_another_worker_takes_over_from_one_that_lets_entries_wait(serving, database):
    async with serving() as stuck:
        await write(database, ("start", bill, 1))
        await until_delivered(database)
        stuck.supervisor.outboxes[0].waiting = lambda *_, **__: asyncio.Event().wait()
        async with serving():
            await write(database, ("start", bill, 2))
            await until_delivered(database)
            assert await results() == ["1 EUR", "2 EUR"]


async def test_refused_entries_stay_with_their_reasons_and_are_passed_over(
    serving, database, cli, caplog
):
    @dataclass
    class Misfit(tarry.BaseHook):
        amount: str

    async with serving():
        run = await tarry.start(collect, "t", 2)
        await until_logged(run, "hook_created")
        await write(
            database,
            ("post", Paid(1), "t", "id"),
            ("post", Paid(9), "t", "id"),
            ("post", Misfit("much"), "t"),
            ("start", bill.with_options(key="k"), 1),
            ("start", bill.with_options(key="k"), 2),
            ("start", bill.with_options(key="k"), 1),
            ("start", tarry.workflow_ref("bil")),
            ("start", tarry.workflow_ref("bill")),
            ("post", Paid(2), "t"),
        )
        assert (await result(run), await results(bill)) == ([1, 2], ["1 EUR"])
        reasons = await refusals(database)
    causes = [
        "HookResumeConflictError",
        "payload.amount",
        "other arguments",
        "mean bill?",
        "'order'",
    ]
    assert [cause in reason for cause, reason in zip(causes, reasons, strict=True)] == [True] * 5
    warned = [each for each in caplog.records if "outbox_entry_refused" in each.message]
    assert [each.levelno for each in warned] == [logging.WARNING] * 5
    listed = await cli.json("outbox", "refused", "--outbox", database)
    assert [each["reason"] for each in listed] == reasons
    assert (listed[1]["token"], listed[1]["payload"]) == ("t", {"amount": "much"})
    assert "much" in (await cli("outbox", "refused", "--outbox", database)).stdout
    assert "No outbox has" in await cli.refusal("outbox", "drop", "999", "--outbox", database)
    await cli("outbox", "retry", str(listed[3]["id"]), "--outbox", database)
    await cli("outbox", "drop", "--all", "--outbox", database)
    mended = tarry.Workflows()

    @mended.workflow
    async def bil() -> str:
        return "at last"

    async with tarry.Worker(mended, cli.store, outboxes=[database]):
        assert (await refusals(database), await results(bil)) == ([], ["at last"])


async def test_entry_that_the_store_will_not_take_is_refused_alone(blank_store, database):
    async with tarry.Worker(shop.wf, blank_store, outboxes=[database]):
        await refuse_rows(blank_store, "attributes", "true")
        odd = bill.with_options(attributes={"is": "odd"})
        await write(database, *(("start", odd if n == 5 else bill, n) for n in range(9)))
        (reason,) = await refusals(database)
        assert "refused by the test" in reason
        assert await results() == [f"{n} EUR" for n in range(9) if n != 5]


@pytest.mark.parametrize(
    ("columns", "values", "cause"),
    [
        ("workflow, arguments", """'bill', '[1]'""", "JSON object"),
        ("workflow, arguments", """'bill', '{"order": "x"}'""", "argument order"),
        ("workflow, arguments", """'bill', '{"order": 1, "colour": 2}'""", "colour"),
        ("workflow, key", "'bill', ''", "start key"),
        ("token", "'t'", "both a token and a payload"),
        ("arguments", "'{}'", "no workflow"),
        ("refusal", "NULL", "neither"),
        ("message", "'rubbish'", "damaged"),
    ],
)
async def test_row_of_plain_sql_that_makes_no_sense_is_refused(
    sqlite_store, database, columns, values, cause
):
    async with tarry.Worker(shop.wf, sqlite_store, outboxes=[database]):
        await sql(database, f"INSERT INTO tarry.outbox ({columns}) VALUES ({values})")
        (reason,) = await refusals(database)
        assert (cause in reason, await all_runs()) == (True, []), reason


async def test_plain_sql_starts_and_posts_in_the_printed_tables(serving, database, cli):
    printed = await cli(
        "outbox", "sql", "--dialect", "sqlite" if is_sqlite(database) else "postgres"
    )
    async with transaction(database) as it:
        run = it.connection.executescript if is_sqlite(database) else it.connection.execute
        await it.call(run, printed.stdout)
    for columns, values in [
        ("workflow, arguments, key", """'bill', '{"order": "7"}', 'k'"""),
        ("workflow, arguments, key", """'bill', '{"order": 7}', 'k'"""),
        (
            "token, payload, workflow, arguments",
            """'t', '{"amount": 1}', 'collect', '{"token": "t", "count": 2}'""",
        ),
        ("token, payload, resume_id", """'t', '{"amount": 2}', 'id'"""),
        ("token, payload, resume_id", """'t', '{"amount": 2}', 'id'"""),
    ]:
        await sql(database, f"INSERT INTO tarry.outbox ({columns}) VALUES ({values})")
    async with serving():
        assert (await refusals(database), await results()) == ([], ["7 EUR", [1, 2]])
        again = await tarry.start(bill.with_options(key="k"), 7)
        assert again.run_id == (await all_runs())[0].run_id


async def test_outbox_serves_one_store(serving, database, tmp_path):
    async with serving():
        pass
    with pytest.raises(tarry.StoreError, match="serves another store"):
        await tarry.Worker(shop.wf, tmp_path / "second.db", outboxes=[database]).__aenter__()
    await sql(database, "DELETE FROM tarry.outbox_store")
    async with tarry.Worker(shop.wf, tmp_path / "second.db", outboxes=[database]):
        await write(database, ("start", bill, 1))
        assert await until(results) == ["1 EUR"]


async def test_store_beside_anothers_outbox_leaves_it_alone(sqlite_store, other_postgres, caplog):
    async with tarry.Worker(shop.wf, sqlite_store, outboxes=[other_postgres]):
        pass
    await write(other_postgres, ("start", bill, 1))
    async with tarry.Worker(shop.wf, other_postgres) as worker:
        assert await result(await tarry.start(bill, 2)) == "2 EUR"
        assert (worker.supervisor.outboxes, "serves another" in caplog.text) == ([], True)


async def test_worker_that_may_not_make_the_tables_says_what_to_run(sqlite_store, other_postgres):
    with suppress(asyncpg.DuplicateObjectError):
        postgres.execute(other_postgres, "CREATE ROLE lowly LOGIN")
    worker = tarry.Worker(shop.wf, sqlite_store, outboxes=[f"{other_postgres}?user=lowly"])
    with pytest.raises(tarry.StoreError, match=r"permission denied.*tarry outbox sql"):
        await worker.__aenter__()


async def test_mistakes_are_named(database, sqlite_store, wf):
    with pytest.raises(tarry.StoreError, match="has no outbox"):
        await write(database, ("start", bill, 1))
    with pytest.raises(tarry.ArgumentError, match="order"):
        await write(database, ("start", bill))
    with pytest.raises(tarry.UsageError, match="BaseHook"):
        await write(database, ("post", "t", Paid(1)))
    for wrong in (database, asyncpg.create_pool(database), None):
        with pytest.raises(tarry.UsageError, match="not a connection"):
            tarry.outbox(wrong)
    with pytest.raises(tarry.StoreError, match="is a tarry store"):
        await tarry.Worker(wf, sqlite_store, outboxes=[sqlite_store]).__aenter__()


async def test_encrypted_stores_outbox_takes_nothing_in_the_clear(
    serving, store, database, cli, caplog
):
    old, new = new_key(), new_key()
    async with serving(encryption_keys=[old, new]):
        pass
    for others in ([], [new_key()]):
        with pytest.raises(tarry.StoreError, match="has no key"):
            await write(database, ("start", bill, 1), encryption_keys=others)
    await write(database, ("start", bill, 1, "MARKER"), encryption_keys=[new_key(), new, old])
    await write(database, ("start", bill, 2), ("start", bill, 3), encryption_keys=[old])
    first, second, _ = await sql(database, "SELECT id, message FROM tarry.outbox ORDER BY id")
    assert b"MARKER" not in first[1]
    moved = f"(SELECT message FROM tarry.outbox WHERE id = {first[0]})"
    await sql(database, f"UPDATE tarry.outbox SET message = {moved} WHERE id = {second[0]}")
    async with serving(encryption_keys=[old]):
        assert ["process lacks" in each for each in await refusals(database)] == [True, True]
        assert await results() == ["3 EUR"]
    async with serving(encryption_keys=[old, new]):
        (reason,) = await refusals(database)
        assert ("moved from another" in reason, await results()) == (True, ["3 EUR", "1 MARKER"])


async def test_environment_delivers_as_it_settles(database):
    async with Environment(shop.wf, outboxes=[database]) as env:
        (run_id,) = await write(database, ("start", bill.with_options(delay="1 day"), 1))
        await env.settle()
        assert await tarry.get_run(run_id).status() == "pending"
        await env.advance("1 day")
        assert await tarry.get_run(run_id).status() == "completed"
    async with Environment(shop.wf, outboxes=[database]) as env:  # as the next test would
        await write(database, ("start", bill, 2))
        await env.settle()
        assert await results() == ["2 EUR"]


async def test_one_database_under_two_urls_is_one_outbox(other_postgres, monkeypatch):
    postgres.execute(
        other_postgres,
        f"ALTER DATABASE {other_postgres.rpartition('/')[2]} SET datestyle = 'SQL, DMY'",
    )
    respelt = other_postgres.replace("127.0.0.1", "localhost")
    async with tarry.Worker(shop.wf, other_postgres, outboxes=[respelt]) as worker:
        await sql(other_postgres, "INSERT INTO tarry.outbox (workflow) VALUES ('bil')")
        (reason,) = await refusals(other_postgres)
        assert (len(worker.outboxes()), "mean bill" in reason) == (1, True)
    cli = Tarry(other_postgres, monkeypatch)
    assert len(await cli.json("outbox", "refused", "--outbox", respelt)) == 1


async def test_commands_list_any_row_and_leave_another_stores_alone(
    sqlite_store, other_sqlite, tmp_path, monkeypatch
):
    async with tarry.Worker(shop.wf, sqlite_store, outboxes=[other_sqlite]):
        await sql(other_sqlite, "INSERT INTO tarry.outbox (workflow, token) VALUES (x'ff', 7)")
        assert len(await refusals(other_sqlite)) == 1
    async with tarry.Worker(shop.wf, another := str(tmp_path / "another.db")):
        pass
    drop = "outbox", "drop", "--all", "--outbox", other_sqlite
    assert "serves another" in await Tarry(another, monkeypatch).refusal(*drop)
    listed = await Tarry(sqlite_store, monkeypatch)("outbox", "refused", "--outbox", other_sqlite)
    assert len(listed.stdout.splitlines()) == 2


async def test_database_that_is_made_anew_gets_its_outbox_again(serving, database):
    async def has_tables():
        with suppress(tarry.StoreError):
            return await write(database, ("start", bill, 1))

    async with serving():
        if is_sqlite(database):
            path_of(database).unlink()
        else:
            await sql(database, "DROP SCHEMA tarry CASCADE")
        await until(has_tables)
        assert await until(results) == ["1 EUR"]


async def test_job_that_finds_no_table_does_not_fail_the_one_that_would_make_it(
    sqlite_store, database
):
    async with (
        tarry.connect(sqlite_store) as client,
        other_outboxes(client.store.backend, [database], create=True) as (outbox,),
    ):
        charter = Charter(id="store")
        missed, joined = await asyncio.gather(
            outbox.id_for(charter), outbox.join(charter, NO_KEYS, "new"), return_exceptions=True
        )
    assert isinstance(missed, tarry.StoreError)
    assert joined == "new"


def test_session_of_several_databases_is_told_what_to_pass():
    with pytest.raises(tarry.UsageError, match=r"session\.connection"):
        tarry.outbox(orm.Session())


async def test_the_page_shows_refused_entries_and_retries_or_drops_them(store, database):
    async def shown():
        page = Html(await http.get("/outbox"))
        ids = [each["value"] for _, each in page.tags if each.get("name") == "id"]
        return len(ids) == 4 and (page, ids)

    async with tarry.Worker(shop.wf, store, outboxes=[database]):
        for name in ("<b>one</b>", "two"):
            await sql(database, f"INSERT INTO tarry.outbox (workflow) VALUES ('{name}')")
        async with mounted() as http:
            page, ids = await until(shown)
    assert "<b>one</b>" in page.text
    form = {"outbox": page.hidden()["outbox"]}
    async with tarry.connect(store), mounted(outboxes=[database]) as http:
        for verb, id in ("drop", ids[0]), ("retry", ids[-1]):
            assert (await http.post(f"/outbox/{verb}", data=form | {"id": id})).status_code == 303
        assert "No entry has been refused" in (await http.get("/outbox")).text
    assert await sql(database, "SELECT workflow FROM tarry.outbox") == [("two",)]
