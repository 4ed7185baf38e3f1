import runpy
from pathlib import Path

import tarry
from tarry.client.checking import check_stored
from tarry.operating import runs
from tarry.store import listing

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "large_store.py"


async def test_the_benchmarks_copies_are_runs_that_replay_and_its_long_run_is_summed_up(store):
    benchmark = runpy.run_path(str(BENCHMARK))
    await benchmark["fill"](store, 50, 5000)
    async with tarry.connect(store) as client:
        long, *copies = [run async for run in listing.runs(client.store)]
        for run in (long, *copies):
            await check_stored(client.store, run, benchmark["wf"].workflows[run.workflow])
        summary = await runs.summary(client.store, long)
    assert len(copies) == 50 and {"running", "completed"} <= {run.status for run in copies}
    assert summary.looked_from > 0 and [wait.kind for wait in summary.waiting_for] == ["timer"]
