"""Random hook programs, over a few tokens and runs, against a small model of the rules."""

import asyncio
import itertools
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tarry
from tests.hooks.support import Note, life, outcome, owner
from tests.support.waiting import until

TOKENS = "ab"
RUNS = 3
# A program's "dispose" and "await" name one of its hooks so far, counting back from the newest.
instructions = st.one_of(
    st.tuples(st.just("create"), st.sampled_from(TOKENS)),
    st.tuples(st.sampled_from(["dispose", "await", "await"]), st.integers(0, 2)),
    st.tuples(st.just("suspend"), st.none()),
)
programs = st.builds(
    lambda token, middle, last: [("create", token), ("suspend", None), *middle, (last, None)],
    st.sampled_from(TOKENS),
    st.lists(instructions, min_size=2, max_size=10),
    st.sampled_from(["return", "raise"]),
)
# What the outside does: moves a run on (starts it, or ends its "suspend"), or resumes tokens.
moves = st.lists(
    st.integers(0, RUNS - 1) | st.text(TOKENS, min_size=1, max_size=3), min_size=4, max_size=12
)


@dataclass(eq=False)
class ModelHook:
    run: "ModelRun"
    token: str
    state: str = "live"
    disposed: bool = False
    buffer: list = field(default_factory=list)


class ModelRun:
    """With one run moving at a time, each operation may as well be decided where it is issued."""

    def __init__(self, program, claims):
        self.claims, self.log, self.seen = claims, [], []
        self.real, self.waits_for = None, "start"
        self._body = self._execute(program)

    def advance(self):
        self.waits_for = next(self._body, "nothing")

    def _execute(self, program):
        hooks = []
        for verb, argument in program:
            if verb == "create":
                hooks.append(hook := ModelHook(self, argument))
                if self.claims.setdefault(argument, hook) is not hook:
                    hook.state = "conflict"
                self.log.append(f"{'created' if hook.state == 'live' else 'conflict'} {argument}")
            elif verb == "suspend":
                yield "a move"
            elif verb == "dispose":
                self._dispose(hooks[-1 - argument % len(hooks)])
            elif verb == "await":
                hook = hooks[-1 - argument % len(hooks)]
                while hook.state == "live" and not hook.buffer:
                    yield hook
                self.seen.append(hook.buffer.pop(0) if hook.state == "live" else hook.state)
        for hook in hooks:
            if hook.state == "live":
                del self.claims[hook.token]
        self.log.append("completed" if verb == "return" else "failed")

    def _dispose(self, hook):
        if hook.state == "live":
            hook.state = "disposed"
            del self.claims[hook.token]
            self.log.append(f"disposed {hook.token}")


def interpreter(wf):
    @wf.workflow
    async def interpret(prefix: str, program: list) -> list[str]:
        hooks, seen, gate = [], [], Note.wait(f"gate {tarry.get_workflow_metadata().run_id}")
        for verb, argument in program:
            if verb == "create":
                hooks.append(Note.wait(prefix + argument))
            elif verb == "suspend":
                await gate
            elif verb == "dispose":
                hooks[-1 - argument % len(hooks)].dispose()
            elif verb == "await":
                hook = hooks[-1 - argument % len(hooks)]
                try:
                    seen.append((await hook).text)
                except (tarry.HookConflictError, tarry.HookDisposedError):
                    seen.append("conflict" if await hook.get_conflict() else "disposed")
        if verb == "raise":
            raise KeyError(seen)
        return seen

    return interpret


class World:
    def __init__(self, flow, prefix, programs):
        self.flow, self.prefix, self.programs = flow, prefix, programs
        self.claims, self.numbers = {}, itertools.count()
        self.runs = [ModelRun(program, self.claims) for program in programs]

    async def move(self, place):
        run = self.runs[place]
        if run.waits_for == "start":
            run.real = await tarry.start(self.flow, self.prefix, self.programs[place])
        elif run.waits_for == "a move":
            await Note().resume(f"gate {run.real.run_id}")
        else:
            return
        run.advance()
        await self.compare(run)

    async def resume(self, token):
        text, hook = str(next(self.numbers)), self.claims.get(token)
        try:
            reached = (await Note(text).resume(self.prefix + token)).run_id
        except tarry.HookNotFoundError:
            reached = None
        assert reached == (hook and hook.run.real.run_id)
        if hook:
            hook.buffer.append(text)
            hook.run.log.append(f"received {token}")
            if hook.run.waits_for is hook:
                hook.run.advance()
            await self.compare(hook.run)

    async def compare(self, run):
        async def log_once_as_long():
            log = [each.replace(self.prefix, "") for each in await life(run.real)]
            log = [each for each in log if "gate" not in each]
            return len(log) >= len(run.log) and log

        assert await until(log_once_as_long) == run.log

    async def check_claims(self):
        for token in TOKENS:
            found, hook = await owner(self.prefix + token), self.claims.get(token)
            assert found in ([hook.run.real.run_id] if hook else ["unknown", "ended"])

    async def finish(self):
        for place, run in enumerate(self.runs):
            while run.waits_for != "nothing":
                is_hook = isinstance(run.waits_for, ModelHook)
                await (self.resume(run.waits_for.token) if is_hook else self.move(place))
            ended = await outcome(run.real)
            assert (ended if run.log[-1] == "completed" else ended.args[0]) == run.seen


async def test_random_programs_follow_the_model(wf, worker):
    flow, prefixes, loop = interpreter(wf), itertools.count(), asyncio.get_running_loop()

    async def play(programs, moves):
        world = World(flow, f"{next(prefixes)}:", programs)
        for move in [0, *moves, *range(RUNS)]:
            for each in move if isinstance(move, str) else [move]:
                await (world.resume(each) if isinstance(each, str) else world.move(each))
        await world.check_claims()
        await world.finish()
        await world.check_claims()

    @settings(
        max_examples=20,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking would wait out a missing event again and again
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(st.lists(programs, min_size=RUNS, max_size=RUNS), moves)
    def check(programs, moves):
        asyncio.run_coroutine_threadsafe(play(programs, moves), loop).result()

    async with worker():
        await asyncio.to_thread(check)
