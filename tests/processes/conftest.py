import pytest

import tarry
from tests.processes import app
from tests.processes.cluster import Cluster
from tests.support.databases import blank_postgres, blank_store  # noqa: F401
from tests.support.pgbouncer import pgbouncer  # noqa: F401


@pytest.fixture
def cluster_on(tmp_path, monkeypatch):
    """Makes clusters, whose processes all end with the test."""
    monkeypatch.setattr(app, "folder", tmp_path)
    clusters = []

    def make(store):
        clusters.append(Cluster(store, tmp_path))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.close()


@pytest.fixture
async def cluster(cluster_on, store):
    """A cluster on each store, with a client open in the test's own process."""
    async with tarry.connect(store):
        yield cluster_on(store)
