"""What a story can do: make calls from the cluster's processes, and look at the ledger."""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import takewhile

import tarry
from tarry.codec.typed import codec_for
from tarry.model.events import HookCreated
from tests.simulation.cluster import Unanswered
from tests.simulation.workflows import Note


class Stage:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.random = cluster.random
        self.ledger = cluster.ledger
        self.expect = cluster.ledger.expect
        self.token = name
        self._starts = 0

    def insist(self, call, *args, **kwargs):
        return self.cluster.insist(partial(call, *args, **kwargs))

    async def dawdle(self, seconds=1.0):
        await asyncio.sleep(self.random.random() * seconds)

    async def start(self, workflow, *args, **options):
        """Starts one run, however often the start must be repeated."""
        self._starts += 1
        keyed = workflow.with_options(key=f"{self.token}/{self._starts}", **options)
        return await self.insist(tarry.start, keyed, *args)

    async def outcome(self, run):
        """The run's result, or the error that stands for it."""
        try:
            return await self.insist(run.return_value)
        except (tarry.WorkflowRunFailedError, tarry.RunCancelledError) as error:
            return error

    async def outcome_despite_pauses(self, run):
        """A pause whose caller gave up on it may still land at any time."""
        ending = asyncio.ensure_future(self.outcome(run))
        while not (await asyncio.wait([ending], timeout=1))[0]:
            with suppress(tarry.EntityConflictError):
                await self.insist(run.unpause)
        return ending.result()

    async def rewind(self, run):
        """To any event, unless a step keeps running or the run has moved on."""
        with suppress(tarry.EntityConflictError):
            await self.insist(run.pause)
        for _ in range(3):
            seq = self.random.randrange(self.ledger.runs()[run.run_id].length)
            with suppress(tarry.EntityConflictError, tarry.UsageError, Unanswered):
                return await self.cluster.attempt(partial(run.rewind, seq, force=True))
            await self.dawdle(0.3)
        with suppress(tarry.EntityConflictError):
            await self.insist(run.unpause)

    async def retry(self, run):
        with suppress(tarry.EntityConflictError):  # an earlier try has revived it
            await self.insist(run.retry, force=True)

    async def send(self, text, wait=None):
        """Sends a note in one of the ways that there are, unless no hook is there to have it."""
        way = self.random.choice((self._resume, self._resume_once, self._carry))
        with suppress(tarry.HookNotFoundError, Unanswered):
            await way(Note(text), wait)

    async def _resume(self, note, wait):
        self._acknowledged(note, await self.insist(note.resume, self.token, note.text, wait))

    async def _resume_once(self, note, wait):
        """With no id of its own, so only the client's own retries may repeat it."""
        resume = partial(note.resume, self.token, wait=wait)
        self._acknowledged(note, await self.cluster.attempt(resume))

    async def _carry(self, note, wait):
        """On a queue that repeats and reorders, and perhaps directly as well."""
        hook = await self.insist(tarry.get_hook_by_token, self.token, wait)
        message = await self.insist(note.message, hook)
        ways = [partial(tarry.deliver, message.to_bytes())] * self.random.randint(1, 3)
        ways += [partial(note.resume, hook, message.resume_id)] * self.random.randint(0, 1)

        async def deliver(way):
            await self.dawdle(0.5)
            with suppress(tarry.HookNotFoundError):
                self._acknowledged(note, await self.insist(way))

        await asyncio.gather(*map(deliver, ways))

    def _acknowledged(self, note, hook):
        first = self.acceptances(note.text)[:1]
        self.expect(
            first and first[0].run_id in (None, hook.run_id),
            "an acknowledged resume is accepted, by one run",
            note,
            hook,
        )

    def acceptances(self, text):
        return self.ledger.accepted.get((self.token, codec_for(Note).encode(Note(text), "")), [])

    def accepted_texts(self):
        """In the order that the store accepted them, up to "end".

        A send that its caller gave up on may still land after that.
        """
        payloads = [payload for token, payload in self.ledger.accepted if token == self.token]
        texts = (codec_for(Note).decode(payload, "").text for payload in payloads)
        return list(takewhile("end".__ne__, texts))

    async def each(self, count, act, within=1.0):
        """Does `act(0)`, `act(1)` and so on side by side, each beginning at a random time."""

        async def one(number):
            await self.dawdle(within)
            return await act(number)

        return await asyncio.gather(*map(one, range(count)))

    async def hook_of(self, run):
        """The run's first hook_created, once there is one."""
        while not (created := self.ledger.events_of(run.run_id, HookCreated)):
            await asyncio.sleep(0.2)
        return created[0]

    def children_of(self, run):
        return [row for row in self.ledger.runs().values() if row.parent == run.run_id]
