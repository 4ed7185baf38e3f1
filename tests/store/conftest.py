import pytest
from msgspec.structs import replace

from tarry.store.locations import backend_for
from tarry.store.store import Store
from tests.support.databases import blank_postgres, blank_store  # noqa: F401
from tests.support.pgbouncer import pgbouncer  # noqa: F401
from tests.support.proxy import proxy  # noqa: F401


@pytest.fixture
async def open_store():
    """Opens `Store`s, each with connections of its own, as another process would have."""
    stores = []

    async def open_one(url):
        stores.append(opened := Store(backend_for(url)))
        await opened.open()
        # As a store's first write does, under locks.
        await opened.amend(lambda charter: replace(charter, id=charter.id or "store"))
        return opened

    yield open_one
    for opened in stores:
        if not opened.closed:
            await opened.close()


@pytest.fixture
async def one(open_store, store):
    return await open_store(store)


@pytest.fixture
async def other(open_store, store):
    return await open_store(store)
