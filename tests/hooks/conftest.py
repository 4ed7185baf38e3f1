import asyncio
import logging
from types import SimpleNamespace

import pytest
import structlog

from tarry.model import durations
from tarry.model.clock import Clock
from tarry.store.postgres.clock import ServerClock
from tests.hooks.support import Note


@pytest.fixture
def warned(caplog):
    """`warned(name)` gives the warnings of that name that tarry has logged."""
    structlog.reset_defaults()
    caplog.set_level(logging.INFO, "tarry")

    def find(name):
        lines = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
        return [line for line in lines if line.split()[0] == name]

    return find


@pytest.fixture
def skip_time(monkeypatch):
    """`skip_time("1h")` moves every store's clock. Alarms already set do not hear of it."""
    ahead = []
    for kind in (Clock, ServerClock):
        monkeypatch.setattr(kind, "now", lambda self, now=kind.now: now(self) + sum(ahead))
    return lambda duration: ahead.append(durations.parse(duration).micros)


@pytest.fixture
def busy(wf):
    """A step that runs until the test lets it finish."""
    begun, finish = asyncio.Event(), asyncio.Event()

    @wf.step
    async def stay_busy() -> None:
        begun.set()
        await finish.wait()

    return SimpleNamespace(step=stay_busy, begun=begun.wait, finish=finish.set)


@pytest.fixture
def collect(wf):
    """A workflow that takes `count` notes from a token, and returns their texts."""

    @wf.workflow
    async def collect(token: str, count: int = 1) -> list[str]:
        async with Note.wait(token) as hook:
            return [(await hook).text for _ in range(count)]

    return collect
