import asyncio
import socket
from dataclasses import dataclass

import pytest

import tarry
from tests.support import postgres
from tests.support.commands import Tarry

wf = tarry.Workflows()


@dataclass
class Line:
    sku: str
    count: int = 1


@wf.workflow
async def order(customer: str, lines: list[Line] | None = None, stock: dict[int, str] = {}):  # noqa: B006
    return customer


START = ("start", "deployed:wf", "order")
MISTAKES = [
    (["frobnicate"], "No such command"),
    (["start"], "Missing argument 'APP'"),
    (["start", "deployed", "order"], "module:name or file.py:name"),
    (["start", "deployed:app", "order"], "Did you mean deployed:wf?"),
    (["start", "nowhere.py:wf", "order"], "There is no file nowhere.py"),
    (["start", "no_such_module:wf", "order"], "No module named 'no_such_module'"),
    (["start", "deployed:wf", "ordre"], "Did you mean order?"),
    ([*START], "lacks the argument 'customer'"),
    ([*START, ""], "The JSON is empty"),
    ([*START, "[1]"], "must be an object"),
    ([*START, "{'customer': 'a'}"], "line 1, column 2"),
    ([*START, '{"customer": "a"} {}'], "Extra data"),
    ([*START, '{"customer": "a", "customer": "b"}'], "'customer' twice"),
    ([*START, '{"customer": NaN}'], "NaN"),
    ([*START, '{"customer": 1e999}'], "1e999"),
    ([*START, '{"customer": 0.12345678901234567890123}'], "a float would change"),
    ([*START, '{"customer": ' + "1" * 5000 + "}"], "too many digits"),
    ([*START, '{"customer": ' + "[" * 10**5 + "]" * 10**5 + "}"], "nested more than 100"),
    ([*START, '{"customer": "\\ud800"}'], "lone surrogate"),
    ([*START, '{"customer": 5}'], "customer does not fit str"),
    ([*START, '{"customer": "a", "line": []}'], "no parameter 'line'"),
    ([*START, '{"customer": "a", "lines": [{"sku": "b", "cuont": 2}]}'], "lines[0].cuont"),
    ([*START, '{"customer": "a", "stock": {"1": "a", "01": "b"}}'], "stock.01"),
    ([*START, "@missing.json"], "No such file"),
    ([*START, "order.json"], "write @order.json"),
    ([*START, '{"customer": "a"}', "--delay", "3 dys"], "unknown unit 'dys'"),
    ([*START, '{"customer": "a"}', "--attr", "team"], "KEY=VALUE"),
    ([*START, '{"customer": "a"}', "--attr", "a=1", "--attr", "a=2"], "two values"),
    ([*START, '{"customer": "a"}', "--key", ""], "start key is empty"),
    ([*START, '{"customer": "a"}', "--store", "mysql://host/db"], "URL scheme 'mysql'"),
    ([*START, '{"customer": "a"}', "--store", "missing/tarry.db"], "does not exist"),
    (["resume", "", "{}"], "token is empty"),
    (["resume", "t" * 1025, "{}"], "1,025 bytes"),
    (["resume", "t", "{"], "where it ends"),
    (["resume", "t", "{}", "--wait", "soon"], "no duration"),
    (["worker", "deployed:wf", "--max-steps", "0"], "max_steps"),
    (["worker", "deployed:wf", "--lease", "0"], "lease"),
    (["worker", "deployed:wf", "--webhooks", "8000"], "no address"),
    (["runs", "--status", "waiting"], "'pending', 'running'"),
    (["prune"], "--older-than"),
    (["prune", "--older-than", "30"], "needs a unit"),
    (["prune", "--older-than", "1M"], "unknown unit 'M'"),
]
NEED_A_STORE = [
    ["show", "01"],
    ["runs"],
    ["hooks"],
    ["health"],
    ["export", "01"],
    ["check", "deployed:wf"],
    ["cancel", "01"],
    ["terminate", "01"],
    ["retry", "--diverged"],
    ["resume", "token", "{}"],
    ["prune", "--older-than", "1d"],
]


@pytest.mark.parametrize(("words", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
async def test_a_mistake_gets_one_line_and_writes_nothing(local, tmp_path, words, cause):
    local.app(wf)
    assert cause in await local.refusal(*words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", NEED_A_STORE, ids=" ".join)
async def test_only_start_and_worker_create_a_store(local, tmp_path, words):
    local.app(wf)
    assert "There is no store" in await local.refusal(*words)
    assert not list(tmp_path.iterdir())


async def test_reading_creates_no_tables_in_postgres(postgres_database, monkeypatch):
    drop = "DROP SCHEMA IF EXISTS tarry CASCADE"
    await asyncio.to_thread(postgres.execute, postgres_database, drop)
    cli = Tarry(postgres_database, monkeypatch)
    for _ in range(2):
        assert "There is no store" in await cli.refusal("runs")


async def test_a_file_that_is_no_store_is_left_alone(local, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database, though long enough to be taken for one")
    local.app(wf)
    assert "not a tarry store" in await local.refusal(
        *START, '{"customer": "a"}', "--store", "notes.txt"
    )
    assert list(tmp_path.iterdir()) == [notes]
    assert notes.read_text().startswith("not a database")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n\nraise KeyError('DATABASE_URL')", "app.py:3: 'DATABASE_URL'"),
        ("def broken(:", "SyntaxError at"),
        ("import sys; sys.exit('two\\nlines')", "two lines"),
        ("wf = 5", "It defines none"),
    ],
)
async def test_an_app_that_does_not_import_is_named_with_its_line(local, tmp_path, source, cause):
    (tmp_path / "app.py").write_text(source)
    assert cause in await local.refusal("worker", "app.py:wf")
    assert not list(tmp_path.glob("tarry.db*"))


async def test_a_port_in_use_is_refused_before_the_store_is_made(local, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "Cannot listen" in await local.refusal(
            "worker", local.app(wf), "--webhooks", address
        )
    assert not list(tmp_path.iterdir())
