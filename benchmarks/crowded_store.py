"""A worker's start and the approvals workload, on an empty store and beside 1,000,000 waiting runs.

python benchmarks/crowded_store.py [--store POSTGRES_URL]
"""

import argparse
import time

import large_store
import uvloop
from features import empty_store

import tarry

# isort: split
import harness  # features.py has put engines/ on the path
import tarry_peer

WAITING = [("order", "waiting", "red", 1)]


async def measure(store, name):
    began = time.perf_counter()
    async with tarry.Worker([tarry_peer.wf, large_store.wf], store):
        engine = tarry_peer.Engine()
        await harness.approve(engine, "first", 0)
        started = time.perf_counter() - began
        report = await harness.approvals(engine, 10_000)
    print(f"{name}: first run done {started:.2f} s after start; {report['value']:,.0f} runs/s")


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--store", help="URL of a PostgreSQL server; SQLite if left out")
    postgres = parser.parse_args().store
    async with empty_store(postgres) as store:
        await measure(store, "Empty")
    async with empty_store(postgres) as store:
        await large_store.fill(store, 1_000_000, 10, WAITING)
        await measure(store, "Crowded")


if __name__ == "__main__":
    uvloop.run(main())
