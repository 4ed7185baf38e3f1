"""One history: a seed picks the stories, the cluster and the faults, and all of it is checked."""

import asyncio
import math
import traceback
from contextlib import ExitStack
from random import Random
from unittest.mock import patch

from tarry.model import bounds
from tarry.model.clock import SECOND
from tarry.runtime.definitions import by_name
from tests.simulation import (
    deploy_stories,
    hook_stories,
    improvising,
    invariants,
    queue_stories,
    run_stories,
    workflows,
)
from tests.simulation.backend import empty_database
from tests.simulation.cluster import Cluster
from tests.simulation.ledger import Ledger
from tests.simulation.stage import Stage
from tests.simulation.timeline import Timeline

STORIES = {
    story.__name__: story
    for each in (hook_stories, run_stories, queue_stories, deploy_stories, improvising)
    for story in each.STORIES
}
_SECONDS_TO_FINISH = 45  # once the faults have stopped
_SECONDS_FOR_POISON = 100  # more, as its deaths go on after that


class _Logger:
    def __init__(self, ledger):
        self._ledger = ledger

    def __getattr__(self, level):
        return self._ledger.log_line


def simulate(seed, stories=None):
    """Returns the history's ledger, with any violations in it."""
    random = Random(seed)
    names = list(STORIES)  # the first goes round, so that any range of seeds tells them all
    stories = stories or [names[seed % len(names)], random.choice(names), "improvisation"]
    timeline, database = Timeline(), empty_database()
    ledger = Ledger(timeline, database, stories)
    timeline.on_error = ledger.loop_error
    ledger.note("stories:", *stories)
    apps = [workflows.app, workflows.scheduled] if "cron" in stories else [workflows.app]
    with _world_replaced(timeline, ledger, Random(f"entropy {seed}")):
        cluster = Cluster(timeline, random, database, ledger, apps)
        try:
            _play(cluster, stories, trouble_seconds=random.choice((1, 3, 6)))
            invariants.check_all(
                ledger, by_name([*apps, workflows.patched_release, workflows.metering(None)])
            )
            ledger.close()
        finally:
            cluster.close()
    return ledger


def _draw_bounds(random):
    """Some histories keep the real sizes. In the others, tiny workloads pass some or all bounds."""
    odds = random.choice((0, 0.2, 0.5, 1))
    return {
        name: random.choice((1, 60, 300) if name.endswith("BYTES") else (1, 2, 3, 7))
        for name in vars(bounds)
        if name.isupper() and not name.startswith("_") and random.random() < odds
    }


def _world_replaced(timeline, ledger, entropy):
    stand_ins = {
        "time.time_ns": lambda: timeline.now * 1000,
        "os.urandom": entropy.randbytes,  # ids
        "random._urandom": entropy.randbytes,  # secrets, and the jitter of retries
        "tarry.logs.get_logger": lambda: _Logger(ledger),
        "tarry.worker.watchdog.Watchdog.start": lambda watchdog: None,
    }
    for name, size in _draw_bounds(entropy).items():
        stand_ins[f"tarry.model.bounds.{name}"] = size
        ledger.note(name, size)
    stack = ExitStack()
    for name, stand_in in stand_ins.items():
        stack.enter_context(patch(name, stand_in))
    return stack


def _play(cluster, stories, trouble_seconds):
    ledger, timeline, untold = cluster.ledger, cluster.timeline, list(stories)

    async def tell(place, name):
        try:
            await STORIES[name](Stage(cluster, f"{name}-{place}"))
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[1]
            ledger.note(*traceback.format_exception(error))
            ledger.violation("no call fails unexpectedly", f"{name}:{where.lineno}: {error!r}")
        untold.remove(name)

    async def direct():
        trouble = asyncio.create_task(cluster.make_trouble(trouble_seconds))
        await asyncio.gather(*(tell(*each) for each in enumerate(stories)))
        while any(run.ended_at is None for run in ledger.runs().values()) or ledger.work():
            await asyncio.sleep(0.3)
        trouble.cancel()

    directing = cluster.director.create_task(direct())
    seconds = trouble_seconds + _SECONDS_TO_FINISH + _SECONDS_FOR_POISON * stories.count("poison")
    ends_at = timeline.now + seconds * SECOND
    timeline.run(lambda: directing.done() or timeline.now - timeline.stepped > ends_at, math.inf)
    for process in timeline.processes:
        process.report_unseen_errors()
    ledger.expect(not untold, "all runs finish", "still waiting:", *untold)
    ledger.expect(directing.done(), "all runs finish", "still queued:", *ledger.work())
