import asyncio
from types import SimpleNamespace

from tarry.store.waking.switchboard import Switchboard


def switchboard(poll_seconds):
    return Switchboard(SimpleNamespace(poll_seconds=poll_seconds))


async def test_one_who_has_just_begun_to_wait_is_not_polled_with_those_before():
    board, polled, last = switchboard(0.01), [], asyncio.Event()

    def first():
        polled.append("first")
        board.poll_soon(last.set)

    board.poll_soon(first)
    board._on_timer()
    board.poll_soon(lambda: polled.append("second"))
    board._on_timer()
    assert polled == ["first"]
    await last.wait()
    assert polled == ["first", "second"]


async def test_one_who_has_stopped_waiting_is_not_polled():
    board, stopped, last = switchboard(0.01), asyncio.Event(), asyncio.Event()
    board.poll_soon(stopped.set)
    board._on_timer()
    board.stop_polling(stopped.set)
    board.poll_soon(last.set)
    await last.wait()
    assert not stopped.is_set()
