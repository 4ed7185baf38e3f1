"""The token actor alone, over a store that answers only when the test says so."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

import tarry
from tarry.actors.token import TokenActors
from tarry.model import events
from tarry.model.clock import Clock
from tarry.model.commands import Closing, DisposeHook, HookInfo, MakeCall
from tarry.model.durations import Span
from tarry.store.failures import NoRoomError, UnavailableError
from tarry.store.rows import RunRow
from tarry.store.rules.flush import Flush
from tarry.store.rules.sending import OvertakingError
from tarry.store.sqlite.doorbell import FifoDoorbell
from tarry.store.store import Store
from tarry.store.waking.notices import TokenChanged
from tests.store.support import HOUR, create, flush, send
from tests.support.waiting import until

HOOK = HookInfo("t", "hook", "run", 0, None)
NO_HOOK = tarry.HookNotFoundError("t")


class Bench(Store):
    """Shows requests by name: a send's resume id, or a flush's run id."""

    def __init__(self):
        doorbell = FifoDoorbell(Path("never opened"))
        doorbell.poll_seconds = 60
        super().__init__(
            SimpleNamespace(name="", clock=Clock(), doorbell=doorbell, is_distant=False)
        )
        self.tokens = TokenActors(self)
        self.pending, self.flushed = {}, []

    def submit(self, request, callback):
        name = request.fence.run_id if isinstance(request, Flush) else request.resume_id
        assert name not in self.pending
        self.pending[name] = request, callback

    def send(self, name, token="t", **options):
        return self.tokens.send(send(token, name, **options))

    def send_early(self, name):
        return self.send(name, wait=Span(HOUR), id_is_new=True)

    def flush(self, name, *commands, **options):
        run = RunRow(name, "flow", "running", 0, b"")
        self.tokens.flush(flush(run, *commands, **options), self.flushed.append)

    def answer(self, **answers):
        for name, answer in answers.items():
            assert name == next(iter(self.pending)), "the store answers in order"
            self.pending.pop(name)[1](answer)

    def announce_claim(self):
        self.switchboard.notify(TokenChanged(TokenChanged.key_for("t")))

    @property
    def names(self):
        return list(self.pending)


def dispose(token):
    return DisposeHook("hook", token, 0, None)


@pytest.fixture
async def bench():
    return Bench()


async def test_operations_go_in_order_without_waiting_and_stay_until_answered(bench):
    bench.flush("create", create("t", "hook"))
    received = bench.send("receive")
    bench.flush("dispose", dispose("t"))
    assert bench.names == ["create", "receive", "dispose"]
    for name in bench.names:
        request = bench.pending[name][0]
        assert request in bench.tokens.by_token["t"]
        bench.answer(**{name: HOOK})
        assert request not in bench.tokens.by_token.get("t", ())
    assert (await received, bench.flushed, bench.tokens.by_token) == (HOOK, [HOOK] * 2, {})


@pytest.mark.parametrize(
    "command", [create("t", "hook"), dispose("t"), MakeCall(0, b"", send("t", "body"))], ids=type
)
async def test_nothing_overtakes_a_send_that_the_store_failed(bench, command):
    bench.send("first")
    bench.answer(first=UnavailableError())
    bench.flush("write", command)
    bench.send("last")
    bench.send("elsewhere", "another token")
    assert bench.names == ["elsewhere"]
    await until(lambda: len(bench.names) > 1)
    assert bench.names == ["elsewhere", "first", "write", "last"]
    assert bench.pending["first"][0].repeated


async def test_a_runs_end_waits_behind_a_send_to_a_token_that_it_frees(bench):
    bench.send("first")
    bench.answer(first=UnavailableError())
    bench.flush("ending", closing=Closing(events.completed(b""), False, [("t", "hook")]))
    assert bench.names == []
    await until(lambda: bench.names)
    assert bench.names == ["first", "ending"]


async def test_a_flush_is_one_write_that_waits_its_turn_in_every_mailbox(bench):
    bench.send("stuck", "a")
    bench.answer(stuck=UnavailableError())
    bench.flush("both", dispose("a"), dispose("b"))
    bench.send("behind", "b")
    assert bench.names == []
    await until(lambda: bench.names)
    assert bench.names == ["stuck", "both", "behind"]


async def test_a_flush_that_was_next_in_one_mailbox_yields_to_a_send_that_fails_there(bench):
    bench.send("on_a", "a")
    bench.answer(on_a=UnavailableError())
    bench.send("on_b", "b")
    bench.flush("both", dispose("a"), dispose("b"))
    bench.answer(on_b=UnavailableError())
    bench.tokens.by_token["a"].repeat_now()
    assert bench.names == ["on_a"]
    bench.tokens.by_token["b"].repeat_now()
    assert bench.names == ["on_a", "on_b", "both"]


async def test_a_long_chain_of_flushes_that_share_tokens_is_let_go_at_once(bench):
    bench.send("stuck", "0")
    bench.answer(stuck=UnavailableError())
    for n in range(3000):
        bench.flush(f"flush {n}", dispose(str(n)), dispose(str(n + 1)))
    await until(lambda: bench.names)
    assert bench.names == ["stuck", *(f"flush {n}" for n in range(3000))]


async def test_early_sends_follow_a_create_of_this_process_into_its_commit(bench):
    bench.send_early("first")
    bench.answer(first=NO_HOOK)
    bench.send_early("second")
    assert bench.names == []
    bench.flush("create", create("t", "hook"))
    assert bench.names == ["create", "first", "second"]


async def test_a_send_behind_an_early_one_loses_its_round_and_both_go_again(bench):
    bench.send_early("first")
    bench.send_early("second")
    bench.answer(first=NO_HOOK)
    assert bench.pending["second"][0].round.is_lost
    bench.announce_claim()
    bench.send("third")
    assert bench.names == ["second"]
    bench.answer(second=OvertakingError())
    assert bench.names == ["first", "second", "third"]
    assert not any(request.round.is_lost for request, _ in bench.pending.values())


async def test_an_early_send_does_not_hold_up_what_needs_no_hook(bench):
    early = bench.send_early("early")
    bench.answer(early=NO_HOOK)
    posted, refused = bench.send("post", keep=Span(HOUR)), bench.send("impatient")
    bench.answer(post=None, impatient=NO_HOOK)
    assert (await posted, refused.exception(), early.done()) == (None, NO_HOOK, False)


async def test_a_send_that_may_be_a_repeat_is_answered_while_an_earlier_one_waits(bench):
    bench.send_early("early")
    bench.answer(early=NO_HOOK)
    bench.send_early("new")
    repeat = bench.send("repeat", wait=Span(HOUR))
    assert bench.names == ["repeat"]
    bench.answer(repeat=HOOK)
    assert await repeat == HOOK


async def test_an_early_send_gives_up_in_its_own_time(bench):
    bench.send_early("patient")
    bench.answer(patient=NO_HOOK)
    brief = bench.send("brief", wait=Span(1000), id_is_new=True)
    while not brief.done():
        await until(lambda: bench.names)
        bench.answer(patient=NO_HOOK, brief=NO_HOOK)
    assert brief.exception() is NO_HOOK


async def test_a_refused_send_is_repeated_only_if_nothing_has_gone_past_it(bench):
    overtaken, last = bench.send("overtaken"), bench.send("last")
    bench.answer(overtaken=NoRoomError(), last=NoRoomError())
    assert isinstance(overtaken.exception(), NoRoomError)
    await until(lambda: bench.names)
    bench.answer(last=HOOK)
    assert await last == HOOK


async def test_a_caller_that_leaves_takes_its_send_and_the_actor_with_it(bench):
    listeners, early = dict(bench.switchboard._listeners), bench.send_early("early")
    bench.answer(early=NO_HOOK)
    early.cancel()
    bench.announce_claim()
    assert (bench.names, bench.tokens.by_token) == ([], {})
    assert bench.switchboard._listeners == listeners


async def test_closing_the_store_ends_a_send_that_waits(store):
    async with tarry.connect(store) as client:
        waiting = client.tokens.send(send("t", "id", wait=Span(HOUR)))
        await until(lambda: client.store.is_idle)
    with pytest.raises(tarry.StoreError, match="closed"):
        await asyncio.wait_for(waiting, 0.5)
