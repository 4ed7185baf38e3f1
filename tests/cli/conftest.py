import sys

import pytest

from tests.support.commands import Tarry


@pytest.fixture(autouse=True)
def _own_folder_and_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cli(store, monkeypatch):
    """The command, on each kind of store."""
    return Tarry(store, monkeypatch)


@pytest.fixture
def local(sqlite_store, monkeypatch):
    """The command, where the kind of store plays no part."""
    return Tarry(sqlite_store, monkeypatch)
