"""What tarry assumes about asyncio is in one module, which checks it."""

import asyncio
import re
from pathlib import Path

import pytest

import tarry
from tarry.runtime.loop import internals

SOURCE = Path(tarry.__file__).parent


@pytest.fixture(autouse=True)
def checked_afresh():
    internals.check.cache_clear()
    yield
    internals.check.cache_clear()


async def rewritten_wait(futures):
    await asyncio.get_running_loop().create_future()


def rewritten_as_completed(awaitables):
    for each in awaitables:
        asyncio.ensure_future(each).add_done_callback(id)
    yield asyncio.sleep(0)


def rewritten_gather(*futures):
    return type("Gathering", (asyncio.Future,), {})()


@pytest.mark.parametrize(
    ("name", "rewritten"),
    [
        ("wait", rewritten_wait),
        ("as_completed", rewritten_as_completed),
        ("gather", rewritten_gather),
    ],
)
async def test_a_python_whose_asyncio_has_changed_is_refused_before_the_store_is_opened(
    monkeypatch, tmp_path, name, rewritten
):
    loop = asyncio.get_running_loop()
    with monkeypatch.context() as patch:
        patch.setattr(asyncio, name, rewritten)
        with pytest.raises(tarry.TarryError, match=f"cannot replay workflows on Python .*{name}"):
            await tarry.Worker([], tmp_path / "tarry.db").__aenter__()
    assert list(tmp_path.iterdir()) == []
    internals.check()
    assert asyncio.get_running_loop() is loop


def test_no_other_module_uses_a_private_name_of_asyncio_or_aiosqlite_or_reads_their_frames():
    private = re.compile(
        r"(asyncio|aiosqlite)\.(\w+\.)*_[a-zA-Z]|asyncio\.tasks|_log_destroy_pending"
        r"|\._transport|\._thread\.daemon|\._tx\.put|f_locals\[|f_locals\.get"
    )
    users = {path for path in SOURCE.rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert users == {Path(internals.__file__)}
