"""What the hook tests share: a payload, a view of a log, and a tap on a store's commits."""

import asyncio
from dataclasses import dataclass

import tarry
from tarry.store.failures import UnavailableError
from tarry.store.rules.flush import Flush
from tests.support.waiting import result, until_logged


@dataclass
class Note(tarry.BaseHook):
    text: str = ""


def texts(notes):
    return [note.text for note in notes]


async def life(run):
    """The run's hook events, as "created a", and its terminal event, as "completed"."""
    return [
        f"{event.type.removeprefix('hook_')} {event.token}"
        if event.type.startswith("hook_")
        else event.type.removeprefix("run_")
        for event in await run.events()
        if event.type.startswith(("hook_", "run_completed", "run_failed", "run_cancelled"))
    ]


async def received(run):
    return [event for event in await run.events() if event.type == "hook_received"]


async def started(flow, *args, hooks=1):
    """A new run, once it has claimed that many tokens."""
    run = await tarry.start(flow, *args)
    await until_logged(run, "hook_created", hooks)
    return run


async def outcome(run):
    """The run's result, or the exception that it failed with."""
    try:
        return await result(run)
    except tarry.WorkflowRunFailedError as failure:
        return failure.error


async def owner(token):
    """The id of the run whose hook is live on the token, or why there is none."""
    try:
        return (await tarry.get_hook_by_token(token)).run_id
    except tarry.HookNotFoundError as error:
        return error.reason


def is_flush(request):
    return isinstance(request, Flush)


def is_final(request):
    return is_flush(request) and request.closing is not None


def carries(command_type):
    return lambda request: is_flush(request) and command_type in map(type, request.commands)


class Catch:
    def __init__(self, matches, action, skip, times):
        self.matches, self.action, self.skip, self.times = matches, action, skip, times
        self.reached = asyncio.Event()
        self.held = []

    def release(self):
        while self.held:
            self.held.pop()()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        self.times = 0
        self.release()


class Tap:
    """Stands between a client and its database, to fail or delay the commits that match."""

    def __init__(self, client):
        backend = client.store.backend
        self.requests = []
        self._catch = None
        self._transact, backend.transact = backend.transact, self._intercept

    def catch(self, matches, action, *, skip=0, times=1):
        """`action` is "refuse", "lose the answer" or "hold"."""
        self._catch = Catch(matches, action, skip, times)
        return self._catch

    def _intercept(self, work, done):
        self.requests += work.requests
        catch = self._catch
        if catch is None or not catch.times or not any(map(catch.matches, work.requests)):
            return self._transact(work, done)
        if catch.skip:
            catch.skip -= 1
            return self._transact(work, done)
        catch.times -= 1

        def fail(_outcome=None):
            catch.reached.set()
            done(UnavailableError("an injected fault"))

        match catch.action:
            case "refuse":
                asyncio.get_running_loop().call_soon(fail)
            case "lose the answer":
                self._transact(work, fail)
            case "hold":
                catch.held.append(lambda: self._transact(work, done))
                catch.reached.set()


FAULTS = ["refuse", "lose the answer"]
