"""Large values through a workflow, on SQLite: one step returns a value, and the next takes it.

python benchmarks/values.py [tarry|dbos]
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pydantic
from features import check

import tarry

PASSES, ROUNDS = 10, 5
DRAW = random.Random(1)


class Product(pydantic.BaseModel):
    id: int
    name: str
    price: Decimal
    added: datetime
    tags: list[str]


def product(**others):
    n = DRAW.randrange(10**6)
    return {"id": n, "name": f"product {n}", "price": n / 100, "tags": ["a", "b"], **others}


KINDS = {
    "2,000 models": (
        list[Product],
        lambda: [Product(**product(added=datetime.now(UTC))) for _ in range(2000)],
    ),
    "5,000 dicts": (list[dict], lambda: [product(stock={"n": 1, "at": "z"}) for _ in range(5000)]),
    "1 MiB of noise": (bytes, lambda: DRAW.randbytes(2**20)),
}


def define(step, workflow, name, annotation, waiting):
    @step(name=f"give {name}")
    async def give() -> annotation:
        return waiting.pop()

    @step(name=f"take {name}")
    async def take(value: annotation) -> int:
        return len(value)

    @workflow(name=name)
    async def passes() -> int:
        return sum([await take(await give()) for _ in range(PASSES)])

    return passes


@asynccontextmanager
async def on_tarry(path, waiting):
    async def run(name):
        return await (await tarry.start(flows[name])).return_value()

    wf = tarry.Workflows()
    flows = {name: define(wf.step, wf.workflow, name, KINDS[name][0], waiting) for name in KINDS}
    async with tarry.Worker(wf, str(path)):
        yield run


@asynccontextmanager
async def on_dbos(path, waiting):
    from dbos import DBOS

    settings = {"name": "values", "log_level": "ERROR", "run_admin_server": False}
    DBOS(config=settings | {"system_database_url": f"sqlite:///{path}"})
    flows = {
        name: define(DBOS.step, DBOS.workflow, name, KINDS[name][0], waiting) for name in KINDS
    }
    DBOS.launch()
    yield lambda name: flows[name]()
    DBOS.destroy()


async def main():
    engines = {"tarry": on_tarry, "dbos": on_dbos}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("engine", nargs="?", choices=engines, default="tarry")
    with tempfile.TemporaryDirectory() as folder:
        path, waiting = Path(folder, "values.db"), []
        async with engines[parser.parse_args().engine](path, waiting) as run:
            for name, (_, make) in KINDS.items():
                seconds = []
                for _ in range(ROUNDS):
                    waiting += [make() for _ in range(PASSES)]
                    expected, began = sum(map(len, waiting)), time.perf_counter()
                    check(await run(name), expected)
                    seconds.append(time.perf_counter() - began)
                print(f"{name}: {statistics.median(seconds) * 1000 / PASSES:.1f} ms")
        print(f"store: {path.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    asyncio.run(main())
