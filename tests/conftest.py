"""The stores and workers that tests run on."""

import uuid

import pytest

import tarry
from tests.support import postgres

_SERVER = pytest.StashKey()


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a parallel run shares one server
        config.stash[_SERVER] = config.workerinput["postgres"]
    elif server := postgres.throw_away_server():
        config.add_cleanup(server.remove)
        config.stash[_SERVER] = server.url
    else:
        config.stash[_SERVER] = None


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["postgres"] = node.config.stash[_SERVER]


def pytest_terminal_summary(terminalreporter, config):
    if config.stash[_SERVER] is None:
        terminalreporter.write_line(postgres.MISSING, yellow=True)


@pytest.fixture(scope="session")
def postgres_database(pytestconfig):
    server = pytestconfig.stash[_SERVER]
    if server is None:
        pytest.skip(postgres.MISSING)
    name = f"test_{uuid.uuid4().hex}"
    postgres.execute(server, f"CREATE DATABASE {name}")
    return f"{server.rpartition('/')[0]}/{name}"


@pytest.fixture
def sqlite_store(tmp_path):
    return f"sqlite:///{tmp_path / 'tarry.db'}"


@pytest.fixture
def postgres_store(postgres_database):
    postgres.empty(postgres_database)
    return postgres_database


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    """The URL of an empty store, of each kind."""
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture(params=[1000, 0], ids=["resident", "replayed"])
def max_resident(request):
    return request.param


@pytest.fixture
def wf():
    return tarry.Workflows()


@pytest.fixture
def worker(wf, store, max_resident):
    """`async with worker():` runs `wf` on each store, resident and replayed at every wake.

    A run that diverges fails at once, unless the test gives a `stall_limit`.
    """

    def make(workflows=wf, **settings):
        settings = {"max_resident": max_resident, "grace": 0, "stall_limit": 0} | settings
        return tarry.Worker(workflows, store, **settings)

    return make
