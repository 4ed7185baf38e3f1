"""With keys set, no value reaches the store in the clear, and none comes back altered."""

import asyncio
import base64
from dataclasses import dataclass

import pytest

import tarry
from tarry.model import bounds
from tarry.model.clock import END_OF_TIME
from tarry.store.rows import TABLES
from tarry.store.secrecy import keys
from tarry.store.secrecy.keys import new_key
from tarry.worker.steps import outcomes
from tests.application import marked, shop
from tests.application.drivers import sql, transaction
from tests.application.marked import Note, has, raw
from tests.application.shop import Paid, bill, collect
from tests.support.commands import Tarry
from tests.support.databases import query
from tests.support.older import make_format_1
from tests.support.waiting import result, until, until_logged, until_status

OLD, NEW = new_key(), new_key()
KINDS = ("argument", "large", "chunk", "checkpoint", "error", "result", "child", "past", "metadata")
KINDS += ("post", "ask", "reply", "held", "plan", "pause", "cancel", "mail", "queued", "state")

waiting = tarry.Workflows()


@waiting.step(queue="unserved")
async def queued(text: str) -> None: ...


@waiting.workflow
async def stuck(text: str) -> None:
    await queued(text)


async def fill(store, encryption_keys):
    """Leaves a value in every private column."""
    async with tarry.Worker([marked.wf, waiting], store, encryption_keys=encryption_keys):
        run = await marked.begin("MARK", "t")
        await Note("MARK-held").post("nobody's")
        await tarry.schedule("nightly", bill.bind(1, "MARK-plan"), every="1 day")
        await until_logged(await tarry.start(stuck, "MARK-queued"), "step_queued")
        await until_logged(cancelled := await tarry.start(stuck, ""), "step_queued")
        await run.pause("MARK-pause")
        await Note("MARK-mail").resume("t asks", resume_id="last")
    async with tarry.connect(store, encryption_keys=encryption_keys):
        await cancelled.cancel(reason="MARK-cancel")
    for table in TABLES:
        for column in table.private:
            assert await query(
                store, f"SELECT 1 FROM tarry.{table.table} WHERE {column} IS NOT NULL"
            )
    return run


async def check_goes_on(store, run, encryption_keys):
    async with tarry.Worker(marked.wf, store, encryption_keys=encryption_keys):
        await run.unpause()
        assert "MARK-argument-checkpoint" in await result(run)
        assert [chunk[-1] async for chunk in run.readable()] == ["1", "2"]
        assert await run.state() == "MARK-state"
        await Note("MARK-mail").resume("t asks", resume_id="last")
        with pytest.raises(tarry.HookResumeConflictError):
            await Note("another").resume("t asks", resume_id="last")
        assert await tarry.start(marked.customer.with_options(key="t"), "MARK", "t") == run


async def test_no_kind_of_value_is_stored_in_the_clear(store, cli, monkeypatch):
    run = await fill(store, [OLD])
    assert not has(raw(store), "MARK")
    assert has(raw(store), "t asks")
    assert "TARRY_ENCRYPTION_KEYS" in await cli.refusal("show", run.run_id)
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", f" {OLD},\n")
    for command in (("show", run.run_id), ("hooks", "nobody's")):
        assert "MARK" in (await cli(*command)).stdout
    await cli("export", run.run_id)
    await cli("schedules")
    await cli("runs")
    await check_goes_on(store, run, None)


@pytest.mark.parametrize("before", [[], [OLD]], ids=["clear", "old_key"])
async def test_rotation_rewrites_what_older_keys_or_none_wrote(store, cli, monkeypatch, before):
    run = await fill(store, before)
    assert [has(raw(store), f"-{kind}") for kind in KINDS] == [not before] * len(KINDS)
    monkeypatch.setattr(bounds, "TABLE_PAGE_ROWS", 2)
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", ",".join([NEW, *before]))
    assert (await cli.json("keys", "rotate"))["rewritten"] > 20
    assert (await cli.json("keys", "rotate"))["rewritten"] == 0
    data = raw(store)
    assert not has(data, "MARK")
    for old in keys.read(before):
        assert old.prefix not in data and old.prefix.hex().encode() not in data
    await check_goes_on(store, run, [NEW])


async def test_rotation_beside_a_busy_worker_loses_nothing(store, database, cli, monkeypatch):
    monkeypatch.setattr(bounds, "TABLE_PAGE_ROWS", 5)
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", f"{NEW},{OLD}")
    async with tarry.Worker(
        shop.wf, store, encryption_keys=[OLD, NEW], outboxes=[database]
    ) as worker:
        runs = [await tarry.start(collect, f"t{n}", 30) for n in range(10)]
        async with transaction(database) as it:
            await it.call(tarry.outbox(it.connection).start, tarry.workflow_ref("later"))
        await shop.until_delivered(database)
        secret = worker.store.warden.edition.cipher.secret

        async def pay(token):
            for amount in range(29):
                await Paid(amount).resume(token, wait=20)

        rotating = cli("keys", "rotate", "--outbox", database)
        await asyncio.gather(rotating, *(pay(f"t{n}") for n in range(10)))
        await tarry.start(bill, 1)
    ((message,),) = await sql(database, "SELECT message FROM tarry.outbox")
    assert message.startswith(keys.read([NEW])[0].prefix)
    async with tarry.Worker(shop.wf, store, encryption_keys=[NEW]) as worker:
        assert worker.store.warden.edition.cipher.secret == secret != b""
        for n, run in enumerate(runs):
            await Paid(29).resume(f"t{n}")
            assert await result(run) == [*range(30)]
        assert len(await shop.all_runs()) == 11


async def test_store_of_format_1_takes_keys(blank_store, monkeypatch):
    await make_format_1(blank_store)
    async with tarry.Worker(shop.wf, blank_store, encryption_keys=[NEW]):
        older = await shop.all_runs()
        assert all([await tarry.get_run(info.run_id).events() for info in older]) and older
        assert await result(await tarry.start(bill, 1, "MARK")) == "1 MARK"
    assert not has(raw(blank_store), "MARK")


@pytest.mark.parametrize("own", [[], [NEW]], ids=["no_key", "another_key"])
async def test_process_that_lacks_the_key_writes_nothing_and_fails_no_run(store, own):
    async with tarry.connect(store, encryption_keys=own) as early:
        async with tarry.connect(store, encryption_keys=[OLD]):
            run = await tarry.start(bill, 1)
        for call in (tarry.start(bill, 2), run.terminate(), run.events(), Paid(1).post("t")):
            with pytest.raises(
                tarry.StoreError, match=r"this process lacks.*TARRY_ENCRYPTION_KEYS"
            ):
                await call
        assert (await run.status(), early.store.commits) == ("pending", 0)
    with pytest.raises(tarry.StoreError, match="this process lacks"):
        await tarry.Worker(shop.wf, store, encryption_keys=own, stall_limit=0).__aenter__()
    async with tarry.Worker(shop.wf, store, encryption_keys=[*own, OLD]):
        assert await result(run) == "1 EUR"


async def test_live_worker_with_no_key_gives_way_once_the_store_is_encrypted(store, caplog):
    async with tarry.Worker(shop.wf, store, stall_limit=0, lease=1, grace=0) as keyless:
        run = await tarry.start(collect, "t", 1)
        await until_logged(run, "hook_created")
        async with tarry.connect(store, encryption_keys=[NEW]):
            await Paid(7).resume("t")
            await until(lambda: "this process lacks" in caplog.text)
        async with tarry.Worker(shop.wf, store, encryption_keys=[NEW]):
            assert await result(run) == [7]
        assert not (await keyless.health()).healthy
        keyless.supervisor.let_go()


async def test_reading_with_keys_does_not_encrypt_a_store(store, cli, monkeypatch):
    async with tarry.Worker(shop.wf, store):
        run = await tarry.start(bill, 1)
        await result(run)
        with monkeypatch.context() as patch:
            patch.setenv("TARRY_ENCRYPTION_KEYS", NEW)
            await cli("show", run.run_id)
            await cli("prune", "--older-than", "0", "--dry-run")
        assert await result(await tarry.start(bill, 2)) == "2 EUR"


async def spoil(store, table, column, run, how):
    """Of that run's rows."""
    name, where = f"tarry.{table}", f"run_id = '{run.run_id}'"
    ((own,),) = await query(store, f"SELECT {column} FROM {name} WHERE {where} LIMIT 1")
    ((other,),) = await query(store, f"SELECT {column} FROM {name} WHERE NOT {where} LIMIT 1")
    value = {
        "altered": own[:-1] + bytes([own[-1] ^ 1]),
        "moved": other,
        "cut_short": own[:30],
        "in_the_clear": b"\x90",
    }[how]
    literal = f"x'{value.hex()}'" if store.startswith("sqlite") else f"'\\x{value.hex()}'"
    await query(store, f"UPDATE {name} SET {column} = {literal} WHERE {where}")


@pytest.mark.parametrize("how", ["altered", "moved", "cut_short", "in_the_clear"])
@pytest.mark.parametrize(
    ("table", "column"), [("log", "events"), ("mail", "event"), ("pieces", "data")]
)
async def test_spoilt_value_is_refused_and_harms_no_other_run(wf, store, table, column, how):
    @wf.workflow
    async def flow(token: str, data: bytes) -> int:
        return (await Paid.wait(token)).amount + len(data)

    async with tarry.Worker(wf, store, encryption_keys=[OLD]):
        runs = victim, neighbour = [await tarry.start(flow, t, marked.large(t)) for t in "ab"]
        for run in runs:
            await until_logged(run, "hook_created")
    async with tarry.connect(store, encryption_keys=[OLD]):
        await asyncio.gather(Paid(1).resume("a"), Paid(2).resume("b"))
    await spoil(store, table, column, victim, how)
    async with tarry.Worker(wf, store, encryption_keys=[OLD]):
        assert await result(neighbour) == 2 + len(marked.large("b"))
        await until_status(victim, "stalled")
        assert isinstance((await victim.info()).error, tarry.SerializationError)


async def test_repeat_is_compared_through_todays_class_across_pages(wf, store, monkeypatch):
    @dataclass
    class Today(tarry.BaseHook):
        amount: int
        currency: str = "EUR"

    monkeypatch.setattr(bounds, "TABLE_PAGE_ROWS", 2)
    async with tarry.Worker(shop.wf, store, encryption_keys=[OLD]):
        run = await tarry.start(collect, "t", 9)
        for amount in range(9):
            await Paid(amount).resume("t", resume_id=f"{amount}", wait=20)
        await result(run)
        await Paid(1).post("later", resume_id="held")
        await Today(8).resume("t", resume_id="8")
        await Today(1).post("later", resume_id="held")
        with pytest.raises(tarry.HookResumeConflictError):
            await Today(7).resume("t", resume_id="8")


async def test_sender_checks_a_payload_before_it_is_encrypted(store):
    async with tarry.Worker(shop.wf, store, encryption_keys=[OLD]):
        await until_logged(await tarry.start(collect, "t", 1), "hook_created")
        with pytest.raises(tarry.TypeValidationError, match="amount"):
            await Note("no amount").resume("t")


async def test_digest_of_a_large_value_confirms_no_guess(wf, tmp_path):
    @wf.workflow
    async def flow(data: bytes) -> None: ...

    digests = []
    for name in ("one", "other"):
        async with tarry.connect(store := f"sqlite:///{tmp_path / name}", encryption_keys=[OLD]):
            await tarry.start(flow, marked.large("same"))
        digests += await query(store, "SELECT digest FROM tarry.pieces")
    assert len({*digests}) == 2


in_child = tarry.Workflows()


@in_child.step(process=True)
async def start_from_a_child() -> tarry.Run:
    return await tarry.start(bill, 1)


async def test_keys_reach_a_blocking_client_and_a_steps_process(sqlite_store):
    @in_child.workflow
    async def flow() -> str:
        return await (await start_from_a_child()).return_value()

    async with tarry.Worker([in_child, shop.wf], sqlite_store, encryption_keys=[OLD]):
        with tarry.connect_sync(sqlite_store, encryption_keys=[OLD]) as client:
            assert await result(await asyncio.to_thread(client.call, tarry.start(flow))) == "1 EUR"


async def test_key_as_people_paste_it(sqlite_store, monkeypatch):
    made = (await Tarry(sqlite_store, monkeypatch)("keys", "new")).stdout
    standard = base64.b64encode(base64.urlsafe_b64decode(made)).decode()
    forms = [
        made,
        [made],
        [standard],
        f'"{made.strip()}"',
        [made.strip().rstrip("=")],
        [made, standard],
    ]
    assert len({tuple(key.id for key in keys.read(form)) for form in forms}) == 1
    assert made.strip()[:20] not in repr(tarry.connect(encryption_keys=[made]).keys)
    for wrong in (["hunter2"], [made[:-5]], [OLD, None], OLD.encode(), 7):
        with pytest.raises(tarry.UsageError, match="encryption_keys") as refusal:
            tarry.connect(sqlite_store, encryption_keys=wrong)
        assert "hunter2" not in str(refusal.value)
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", " ")
    with pytest.raises(tarry.UsageError, match="is set, but empty"):
        tarry.connect(sqlite_store)


def test_subkey_is_replaced_long_before_its_nonces_could_repeat(monkeypatch):
    monkeypatch.setattr(keys, "_USES", 2)
    (key,) = keys.read([new_key()])
    stored = [key.encrypt(b"value", b"here") for _ in range(9)]
    assert len({each[: keys._HEADER_END] for each in stored}) > 2
    assert {key.decrypt(each, b"here") for each in stored} == {b"value"}


async def test_run_whose_own_row_is_spoilt_stalls_alone_and_can_be_removed(store, cli, monkeypatch):
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", OLD)
    async with tarry.Worker(shop.wf, store):
        await until_logged(victim := await tarry.start(collect, "t", 1), "hook_created")
    async with tarry.connect(store):
        await victim.cancel(reason="why")
        neighbour = await tarry.start(bill, 1)
    await query(store, f"UPDATE tarry.runs SET packed_extras = secret WHERE id = '{victim.run_id}'")
    async with tarry.Worker(shop.wf, store):
        assert await result(neighbour) == "1 EUR"
        await until_status(victim, "stalled")
        assert "has been altered" in str((await victim.info()).error)
    assert len(await cli.json("runs")) == 2
    for command in ("terminate", "delete"):
        await cli(command, victim.run_id)


async def alter(store, table, column, where):
    other = "x'90'" if store.startswith("sqlite") else "'\\x90'"
    await query(store, f"UPDATE tarry.{table} SET {column} = {other} WHERE {where}")


@pytest.mark.parametrize("limit", [None, tarry.Limit("one", concurrency=1)])
async def test_spoilt_queued_step_is_queued_anew_and_holds_up_no_other(wf, store, limit, caplog):
    @wf.step(queue="charges", limit=limit)
    async def charge(amount: int) -> int:
        return amount

    @wf.workflow
    async def flow(amount: int) -> int:
        return await charge(amount)

    async with tarry.Worker(wf, store, encryption_keys=[OLD]):
        runs = [await tarry.start(flow, amount) for amount in range(3)]
        for run in runs:
            await until_logged(run, "step_queued")
    await alter(store, "work", "packed_call", f"run_id = '{runs[0].run_id}'")
    async with tarry.Worker(wf, store, encryption_keys=[OLD], queues=["default", "charges"]):
        assert [await result(run) for run in runs[::-1]] == [2, 1, 0]
    assert "value_refused" in caplog.text
    assert "job_failed" not in caplog.text


async def test_spoilt_schedule_stops_and_can_be_replaced_or_deleted(
    store, cli, monkeypatch, caplog
):
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", OLD)
    async with tarry.connect(store):
        replaced, deleted, neighbour = [
            await tarry.schedule(name, bill.bind(1), every="1s") for name in "abc"
        ]
    await alter(store, "schedules", "packed_plan", "name <> 'c'")

    async def has_ticked(schedule):
        return (await schedule.info()).last_run_id is not None

    async with tarry.Worker(shop.wf, store):
        await until(lambda: caplog.text.count("value_refused") == 2)
        await until(lambda: has_ticked(neighbour))
        assert (await cli("schedules")).stdout.count("(altered)") == 2
        with pytest.raises(tarry.SerializationError, match="Replace it, or delete it"):
            await replaced.trigger()
        assert not await has_ticked(replaced)
        await deleted.delete()
        await tarry.schedule("a", bill.bind(2), every="1s")
        await until(lambda: has_ticked(replaced))
        assert [each.id async for each in tarry.list_schedules()] == ["a", "c"]


async def test_spoilt_post_does_not_expire_and_stalls_the_run_that_claims_it(
    store, cli, monkeypatch
):
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", OLD)
    async with tarry.connect(store):
        for token in "tu":
            await Paid(1).post(token)
    await alter(store, "held", "event", "token = 't'")
    await query(store, "UPDATE tarry.held SET expires_at = 1")

    async def is_settled():
        return await query(store, "SELECT token, expires_at FROM tarry.held") == [
            ("t", END_OF_TIME)
        ]

    async with tarry.Worker(shop.wf, store):
        await until(is_settled)
        assert "cannot be read" in (await cli("hooks", "t")).stdout
        await until_status(victim := await tarry.start(collect, "t", 1), "stalled")
        assert isinstance((await victim.info()).error, tarry.SerializationError)
        assert await result(await tarry.start(bill, 1)) == "1 EUR"


async def test_token_whose_own_row_is_spoilt_still_gives_its_posts(store):
    async with tarry.connect(store, encryption_keys=[OLD]):
        for amount in (1, 2):
            await Paid(amount).post("t")
    await alter(store, "tokens", "packed_extras", "token = 't'")
    async with tarry.Worker(shop.wf, store, encryption_keys=[OLD]):
        assert await result(await tarry.start(collect, "t", 2)) == [1, 2]


async def test_spoilt_metadata_is_refused_and_hides_no_other_hook(wf, store, cli, monkeypatch):
    @wf.workflow
    async def flow(token: str) -> int:
        return (await Paid.wait(token, metadata={"of": token})).amount

    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", OLD)
    async with tarry.Worker(wf, store):
        for token in "tu":
            await until_logged(await tarry.start(flow, token), "hook_created")
    await alter(store, "tokens", "metadata", "token = 't'")
    assert len(await cli.json("hooks")) == 2
    async with tarry.connect(store):
        assert (await tarry.get_hook_by_token("u")).metadata == {"of": "u"}
        with pytest.raises(tarry.SerializationError):
            _ = (await tarry.get_hook_by_token("t")).metadata


async def test_rotation_names_a_spoilt_value_and_keeps_it(store, cli, monkeypatch):
    async with tarry.connect(store, encryption_keys=[OLD]):
        await tarry.schedule("nightly", bill.bind(1), every="1 day")
    await alter(store, "schedules", "packed_plan", "name = 'nightly'")
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", f"{NEW},{OLD}")
    assert "nightly" in await cli.refusal("keys", "rotate")
    assert await query(store, "SELECT packed_plan FROM tarry.schedules") == [(b"\x90",)]


async def test_outbox_left_out_of_a_rotation_is_told_of_and_fails_no_run(
    wf, store, other_sqlite, cli, monkeypatch, caplog
):
    monkeypatch.setattr(outcomes, "_KEY_SECONDS", 0.05)
    has_committed = asyncio.Event()

    @wf.step(max_retries=1)
    async def charge() -> int:
        async with transaction(other_sqlite) as it:
            charged = await it.call(tarry.once, it.connection, "charge", lambda: 7)
        if not has_committed.is_set():
            has_committed.set()
            await asyncio.Event().wait()
        return charged

    @wf.workflow
    async def flow() -> int:
        return await charge()

    async with tarry.Worker(wf, store, encryption_keys=[OLD], outboxes=[other_sqlite], grace=0):
        run = await tarry.start(flow)
        await has_committed.wait()
    monkeypatch.setenv("TARRY_ENCRYPTION_KEYS", f"{NEW},{OLD}")
    assert "not rewritten: 1" in (await cli("keys", "rotate")).stderr
    async with tarry.Worker(wf, store, encryption_keys=[NEW]):
        await until(lambda: caplog.text.count("key_missing") > 3)
        assert (await cli.json("keys", "rotate", "--outbox", other_sqlite))["outboxes_left"] == 0
        assert await result(run) == 7
