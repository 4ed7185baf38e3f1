"""Where a store may be, and what is refused."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import tarry
from tarry.store.locations import backend_for


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TARRY_STORE", raising=False)


def files():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


async def refusal(location):
    before = files()
    with pytest.raises(tarry.StoreError) as refused:
        await tarry.connect(location).__aenter__()
    assert files() == before
    return str(refused.value)


@pytest.mark.parametrize(
    ("location", "name"),
    [
        (None, "tarry.db"),
        ("plain.db", "plain.db"),
        (Path("a path.db"), "a path.db"),
        ("sqlite:///relative.db", "relative.db"),
        ("sqlite:///{here}/absolute.db", "absolute.db"),
        ("sqlite+aiosqlite:///alchemy.db", "alchemy.db"),
        ("~/home.db", "home.db"),
        ("odd %41?#é.db", "odd %41?#é.db"),
        ("postgres.db", "postgres.db"),
    ],
)
async def test_location_names_a_file(location, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    async with tarry.connect(location.format(here=tmp_path) if type(location) is str else location):
        assert (tmp_path / name).stat().st_size > 0


def test_environment_names_the_store_unless_the_caller_does(monkeypatch, tmp_path):
    monkeypatch.setenv("TARRY_STORE", "sqlite:///from-environment.db")
    assert backend_for(None).name == str(tmp_path / "from-environment.db")
    assert backend_for("given.db").name == str(tmp_path / "given.db")


def test_link_to_a_store_shares_its_lock_and_doorbell(tmp_path):
    os.symlink("real.db", "link.db")
    assert backend_for("link.db").name == str(tmp_path / "real.db")


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("mysql://user:hunter2@db/shop", "scheme 'mysql'"),
        ("postgress://user:hunter2@db/shop", "scheme 'postgress'"),
        ("postgresql//user:hunter2@db/shop", "mistyped URL"),
        ("postgresql:user:hunter2@db/shop", "mistyped URL"),
        ("jdbc:postgresql://db/shop?password=hunter2", "mistyped URL"),
        ("'postgresql://user:hunter2@db/shop'", "mistyped URL"),
        ("host=db password=hunter2", "mistyped URL"),
        ("user:hunter2@db/shop", "mistyped URL"),
        ("user:hunter2@db:5432", "mistyped URL"),
        ("sqlite://two-slashes.db", "three slashes"),
        ("sqlite:///file.db?mode=ro", "three slashes"),
        ("sqlite:file.db", "mistyped URL"),
        ("sqlite:///:memory:", "must be a file"),
        ("file::memory:", "mistyped URL"),
        ("sqlite:///", "must be a file"),
        ("", "must be a file"),
        ("nul\0.db", "must be a file"),
        ("missing/tarry.db", "missing, for the store, does not exist"),
        ("~nobody-of-that-name/tarry.db", "does not exist"),
        (".", "is a folder"),
        ("x" * 300, "too long"),
    ],
)
async def test_bad_location_is_refused_with_its_cause_and_no_password(location, cause):
    message = await refusal(location)
    assert cause in message
    assert "hunter2" not in message


async def test_location_of_the_wrong_type_is_refused():
    with pytest.raises(tarry.UsageError, match="URL or a path, not int"):
        await tarry.connect(5432).__aenter__()


@pytest.mark.parametrize("content", [b"x", b"my notes\n" * 500, b"SQLite format 3\0" + bytes(200)])
async def test_file_that_is_no_database_is_left_alone(content):
    Path("file").write_bytes(content)
    assert "not a tarry store" in await refusal("file")


@pytest.mark.parametrize("journal", ["delete", "wal"])
async def test_someone_elses_database_is_left_alone(journal):
    with closing(sqlite3.connect("app.db")) as connection:
        connection.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE runs (id)")
    assert "not a tarry store" in await refusal("app.db")


async def test_someone_elses_database_is_not_checkpointed_after_their_crash():
    with closing(sqlite3.connect("live.db")) as connection:
        connection.executescript("PRAGMA journal_mode = wal; CREATE TABLE orders (id)")
        for suffix in ("", "-wal"):
            shutil.copy(f"live.db{suffix}", f"app.db{suffix}")
    before = files()
    with pytest.raises(tarry.StoreError, match="not a tarry store"):
        await tarry.connect("app.db").__aenter__()
    Path("app.db-shm").unlink(missing_ok=True)  # SQLite's index of the log, which any reader makes
    assert files() == before


async def test_missing_driver_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    for name in [name for name in sys.modules if name.startswith("tarry.store.postgres")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(tarry.StoreError, match=r"asyncpg.*extra 'postgres'"):
        backend_for("postgresql://user:hunter2@db/shop")
