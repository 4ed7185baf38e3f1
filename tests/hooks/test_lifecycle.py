"""Creating, conflicting and disposing, as the log and the claims show them."""

import asyncio
import base64
import re
from functools import partial

import pytest

import tarry
from tarry.model.commands import CreateHook
from tarry.model.ids import generate_token
from tarry.runtime.machine import Machine, News
from tarry.store.rules.starting import Start
from tests.hooks.support import Note, Tap, carries, life, outcome, owner, started
from tests.support.waiting import result, types, until, until_logged


async def test_wait_alone_registers_at_the_next_suspension_or_the_end(wf, worker):
    @wf.workflow
    async def flow(then: str) -> None:
        Note.wait(then, metadata={"for": then})
        if then == "sleep":
            await tarry.sleep("1h")
        if then == "raise":
            raise KeyError(then)

    async with worker():
        sleeping = await started(flow, "sleep")
        hook = await tarry.get_hook_by_token("sleep")
        assert (hook.run_id, hook.metadata) == (sleeping.run_id, {"for": "sleep"})
        for then, ending in [("return", "completed"), ("raise", "failed")]:
            run = await tarry.start(flow, then)
            await outcome(run)
            assert await life(run) == [f"created {then}", ending]


async def test_wait_neither_suspends_nor_moves_the_clock(wf, worker):
    @wf.workflow
    async def flow() -> tuple[list[str], bool]:
        order, before = [], tarry.now()
        asyncio.get_running_loop().call_soon(order.append, "other callback")
        Note.wait("a")
        order.append("after wait")
        still = tarry.now() == before
        await tarry.sleep("1ms")
        return order, still

    async with worker():
        assert await result(await tarry.start(flow)) == (["after wait", "other callback"], True)


async def test_a_hook_left_at_once_is_created_then_disposed(wf, worker):
    @wf.workflow
    async def flow() -> None:
        async with Note.wait("a"):
            pass
        await tarry.sleep("1ms")
        hook = Note.wait("b")
        hook.dispose()
        hook.dispose()

    async with worker():
        await result(run := await tarry.start(flow))
        assert await life(run) == [
            "created a",
            "disposed a",
            "created b",
            "disposed b",
            "completed",
        ]


async def test_a_taken_token_gives_a_conflict_and_leaves_its_owner_alone(wf, worker, collect):
    @wf.workflow
    async def rival(how: str) -> str:
        async with Note.wait("a") as hook:
            try:
                if how == "await":
                    await hook
                elif how == "iterate":
                    async for _ in hook:
                        pass
                elif how == "get_conflict":
                    return (await hook.get_conflict()).run_id
            except tarry.HookConflictError as error:
                return f"{error.token} {error.conflicting_run_id}"
        return "left"

    async with worker():
        first = await started(collect, "a")
        before, hook = await first.events(), await tarry.get_hook_by_token("a")
        for how, expected in [
            ("await", f"a {first.run_id}"),
            ("iterate", f"a {first.run_id}"),
            ("get_conflict", first.run_id),
            ("leave", "left"),
        ]:
            run = await tarry.start(rival, how)
            assert await result(run) == expected
            assert await life(run) == ["conflict a", "completed"]
        assert (await first.events(), await tarry.get_hook_by_token("a")) == (before, hook)
        await Note("still mine").resume("a")
        assert await result(first) == ["still mine"]


async def test_a_run_conflicts_with_its_own_live_hook(wf, worker):
    @wf.workflow
    async def flow() -> list[str | None]:
        first, second = Note.wait("a"), Note.wait("a")
        second.dispose()
        rivals = [await first.get_conflict(), await second.get_conflict()]
        return [*(rival and rival.run_id for rival in rivals), (await first).text]

    async with worker():
        run = await started(flow)
        await Note("x").resume("a")
        assert await result(run) == [None, run.run_id, "x"]
        assert await life(run) == ["created a", "conflict a", "received a", "completed"]


async def test_of_many_runs_that_want_a_token_one_gets_it(worker, collect):
    async with worker(), worker():
        runs = await asyncio.gather(*(tarry.start(collect, "a") for _ in range(8)))
        winner = (await tarry.get_hook_by_token("a", wait=20)).run_id
        errors = [await outcome(run) for run in runs if run.run_id != winner]
        assert [error.conflicting_run_id for error in errors] == [winner] * 7


async def test_every_way_out_of_the_block_disposes_and_suspending_does_not(wf, worker):
    @wf.workflow
    async def flow(how: str) -> None:
        async def hold():
            async with Note.wait(how) as hook:
                await hook
                await tarry.sleep("1ms")
                if how == "raise":
                    raise KeyError(how)
                if how != "return":
                    await tarry.sleep("1h")

        task = asyncio.create_task(hold())
        if how in ("cancel task", "leave task"):
            await Note.wait(f"{how}!")
            if how == "leave task":
                return
            task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async with worker():
        for how, ending in [("return", "completed"), ("raise", "failed")]:
            run = await started(flow, how)
            assert await owner(how) == run.run_id
            await Note().resume(how)
            await outcome(run)
            assert (await life(run))[-2:] == [f"disposed {how}", ending]
            assert await owner(how) == "ended"
        for how in ["cancel task", "leave task"]:
            run = await started(flow, how, hooks=2)
            await Note().resume(f"{how}!")
            await result(run)
            assert (await life(run))[-2:] == [f"disposed {how}", "completed"]
        run = await started(flow, "cancel run")
        await run.cancel()
        with pytest.raises(tarry.RunCancelledError):
            await result(run)
        assert await life(run) == ["created cancel run", "disposed cancel run", "cancelled"]


async def test_the_token_is_free_as_soon_as_the_disposal_is_logged(wf, worker, collect):
    @wf.workflow
    async def flow() -> None:
        async with Note.wait("a") as hook:
            await hook
        await tarry.sleep("1h")

    async with worker():
        run = await started(flow)
        await Note().resume("a")
        await until_logged(run, "hook_disposed")
        assert await owner("a") == "ended"
        assert (await started(collect, "a")).run_id == await owner("a")


async def test_a_chain_on_one_token_keeps_its_order_and_leaves_nothing_out(wf, worker):
    @wf.workflow
    async def flow() -> str:
        for _ in range(3):
            Note.wait("a").dispose()
        hook = Note.wait("a")
        text = (await hook).text
        hook.dispose()
        Note.wait("a").dispose()
        Note.wait("a")
        return text

    async with worker():
        run = await started(flow, hooks=4)
        hook = await Note("x").resume("a")
        assert await result(run) == "x"
        pair = ["created a", "disposed a"]
        assert await life(run) == [
            *pair * 3,
            *["created a", "received a", "disposed a"],
            *pair,
            *["created a", "completed"],
        ]
        ids = [event.hook_id for event in await until_logged(run, "hook_created")]
        assert (len(set(ids)), ids[3]) == (6, hook.hook_id)


async def test_many_tokens_settle_in_one_commit_whatever_each_one_meets(wf, worker, collect):
    @wf.workflow
    async def flow() -> list[bool]:
        hooks = [Note.wait(f"t{n}") for n in range(50)]
        return [await hook.get_conflict() is None for hook in hooks]

    async with worker() as running:
        await started(collect, "t7")
        tap = Tap(running)
        run = await tarry.start(flow)
        assert await result(run) == [n != 7 for n in range(50)]
        assert [len(each.commands) for each in filter(carries(CreateHook), tap.requests)] == [50]


async def test_hooks_live_at_the_end_lose_their_claims_and_get_no_disposal(wf, worker, collect):
    @wf.workflow
    async def flow(how: str) -> None:
        await Note.wait("a")
        if how == "failed":
            raise KeyError(how)

    async with worker():
        for how in ["completed", "failed", "cancelled"]:
            run = await started(flow, how)
            await (run.terminate() if how == "cancelled" else Note().resume("a"))
            await until_logged(run, f"run_{how}")
            assert "hook_disposed" not in await types(run)
            assert await owner("a") == "ended"
        assert (await started(collect, "a")).run_id == await owner("a")


async def test_after_dispose_awaiting_raises_and_iteration_ends(wf, worker):
    @wf.workflow
    async def flow() -> list[str]:
        hook = Note.wait("a")

        async def iterate():
            return [note.text async for note in hook]

        async def take():
            try:
                return (await hook).text
            except tarry.HookDisposedError as error:
                return f"disposed {error.token}"

        waiting = [asyncio.create_task(iterate()), asyncio.create_task(take())]
        await tarry.sleep("1ms")
        hook.dispose()
        return [
            str(each) for each in [*await asyncio.gather(*waiting), await iterate(), await take()]
        ]

    async with worker():
        assert await result(await tarry.start(flow)) == ["[]", "disposed a"] * 2


async def test_a_step_can_hand_out_the_token_and_be_answered_at_once(wf, worker, store):
    begun = []

    @wf.step(max_retries=0)
    async def hand_out(token: str) -> None:
        begun.append(token)
        await Note("at once").resume(token)

    @wf.workflow
    async def flow() -> str:
        hook = Note.wait()
        await hand_out(hook.token)
        return (await hook).text

    async with worker() as running:
        async with Tap(running).catch(carries(CreateHook), "hold") as claim, tarry.connect(store):
            run = await tarry.start(flow)
            await claim.reached.wait()
            assert (await life(run), begun) == ([], [])
        assert await result(run) == "at once"


async def test_a_conflict_is_a_warning_once_unless_the_body_asks(wf, worker, collect, warned):
    @wf.step
    async def work() -> None: ...

    @wf.workflow
    async def rival(asks: str, works: bool) -> None:
        hook = Note.wait("secret-token")
        if asks == "first":
            await hook.get_conflict()
        if works:
            await work()
        if asks == "last":
            await hook.get_conflict()
        if works:
            await tarry.sleep("1ms")

    runs = {}
    async with worker():
        await started(collect, "secret-token")
        for asks in ["never", "first", "last"]:
            for works in [False, True]:
                runs[asks, works] = run = await tarry.start(rival, asks, works)
                await result(run)
    lines = warned("hook_conflict")
    counts = {case: sum(run.run_id in line for line in lines) for case, run in runs.items()}
    assert counts == {(asks, works): int(asks == "never") for asks, works in runs}
    assert "secret-token" not in "".join(lines)


async def test_generated_tokens_are_long_url_safe_distinct_and_stable(wf, worker, warned, caplog):
    @wf.workflow
    async def flow() -> list[str]:
        hooks = [Note.wait() for _ in range(20)]
        await Note.wait("go")
        return [hook.token for hook in hooks]

    async def tokens_of_a_run():
        async with worker():
            run = await started(flow, hooks=21)
        async with worker():
            await Note().resume("go")
            tokens = await result(run)
            assert [each.token for each in await until_logged(run, "hook_created")][:20] == tokens
        return tokens

    tokens = await tokens_of_a_run() + await tokens_of_a_run()
    assert len(set(tokens)) == 40
    assert all(re.fullmatch(r"[A-Za-z0-9_-]+", token) for token in tokens)
    numbers = [int.from_bytes(base64.urlsafe_b64decode(token[1:])) for token in tokens]
    varying = [bit for bit in range(256) if len({number >> bit & 1 for number in numbers}) == 2]
    assert len(varying) >= 128
    assert "hook_created" in caplog.text
    assert not [token for token in tokens if token in caplog.text]


async def test_the_log_and_the_run_id_do_not_give_away_a_generated_token(wf, worker):
    @wf.workflow
    async def flow() -> None:
        await Note.wait()

    def first_token(run, secret, log):
        make_token = partial(generate_token, secret)
        replayed = Machine(flow, run.run_id, log[0], make_token=make_token, stored=len(log))
        replayed.advance(log)
        output = replayed.advance(News(lambda: 0, [], 0, False, []))
        tokens.extend(create.token for create in output.commands)
        replayed.drop()

    async with worker() as running:
        tap, tokens = Tap(running), []
        run = await started(flow)
        *log, created = await run.events()
        secret = next(each.run.entropy[:32] for each in tap.requests if isinstance(each, Start))
        for guess in (secret, b"", log[0].seed):
            asyncio.get_running_loop().call_soon(first_token, run, guess, log)
        await until(lambda: len(tokens) == 3)
        assert [token == created.token for token in tokens] == [True, False, False]
        assert secret not in log[0].seed


async def test_wait_outside_a_workflow_or_on_a_plain_class_is_refused():
    class Plain(tarry.BaseHook):
        pass

    with pytest.raises(tarry.ContextError, match=r"Note\.wait"):
        Note.wait("a")
    with pytest.raises(tarry.UsageError, match="dataclass"):
        await Plain().resume("a")
