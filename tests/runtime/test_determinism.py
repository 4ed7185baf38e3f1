import contextlib
import datetime as dt
import functools
import importlib
import logging
import random
import re
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import pydantic
import pytest

import tarry
from tarry.runtime.lint.determinism import FORBIDDEN, FORBIDDEN_BARE, scan
from tests.support.waiting import result, types

NEWER_THAN_THIS_PYTHON = () if sys.version_info >= (3, 14) else ("uuid6", "uuid7")
CALLS = [
    (module, name, instead)
    for module, names, instead in FORBIDDEN + FORBIDDEN_BARE
    for name in names.split()
]
SPELLINGS = [
    "import {module}\nasync def flow():\n    {module}.{name}()",
    "from {module} import {first} as it\nasync def flow():\n    it{rest}()",
    "async def flow():\n    import {module}\n    {module}.{name}()",
    "async def flow():\n    from {module} import {first}\n    {name}()",
    "import {module}\ndef helper():\n    return {module}.{name}()\nasync def flow():\n    helper()",
]


def compiled(source, names=()):
    namespace = dict(names, __name__="app")
    exec(compile(source, "app.py", "exec"), namespace)
    return namespace["flow"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_listed_call_is_found_with_its_line_and_what_to_use(spelling):
    for module, name, instead in CALLS:
        is_missing = spelling[:5] != "async" and not importlib.util.find_spec(module)
        if is_missing or name in NEWER_THAN_THIS_PYTHON:
            continue
        first, dot, rest = name.partition(".")
        source = spelling.format(module=module, name=name, first=first, rest=dot + rest)
        problem = scan(compiled(source))
        assert problem and f"{name} at app.py:3," in problem, source
        assert problem.endswith(f"Use {instead}."), source


def test_the_docs_list_every_forbidden_call():
    page = (Path(__file__).parents[2] / "docs" / "determinism.md").read_text()
    table = page.partition("## Forbidden calls")[2].partition("\n#")[0]
    listed = {
        (row[1].strip(" `"), name.removesuffix("()"))
        for row in (line.split("|") for line in table.splitlines() if line.startswith("| `"))
        for name in re.findall(r"`([^`]+)`", row[2])
    }
    assert listed == {(module, name) for module, name, _ in CALLS}


def stamp():
    return time.time()


def by_way_of_another():
    return stamp()


def ping(n):
    return n and pong(n - 1)


def pong(n):
    return ping(n)


@functools.cache
def cached_stamp():
    return time.time()


@contextlib.contextmanager
def timed():
    yield time.perf_counter()


def timing(function):
    @functools.wraps(function)
    async def wrapper():
        time.perf_counter()
        return await function()

    return wrapper


class Stamper:
    def harmless(self):
        return 1

    def stamp(self):
        return time.time()

    def by_way_of_self(self):
        return self.stamp()

    @property
    def age(self):
        return time.time()

    @classmethod
    def by_way_of_cls(cls):
        return cls.static()

    @staticmethod
    def static():
        return time.time()

    def __call__(self):
        return time.time()


class Stopwatch:
    def __enter__(self):
        return time.monotonic()

    def __exit__(self, *error):
        pass


class StampedAtBirth:
    def __init__(self):
        self.at = time.time()


@dataclass
class Ticket(tarry.BaseHook):
    title: str
    id: uuid.UUID = field(default_factory=uuid.uuid4)


class Receipt(pydantic.BaseModel):
    at: datetime = pydantic.Field(default_factory=lambda: datetime.now(dt.UTC), alias="When")


class Explosive:
    def __getattribute__(self, name):
        raise SystemExit("The scan ran the user's code.")


shared = tarry.Workflows()


@shared.step
async def stamping_step():
    return time.time()


@shared.workflow
async def stamping_workflow():
    return time.time()


STAMPER, FOLDER = Stamper(), Path("data")
roll = functools.partial(random.randint, 1, 6)


def flow_of(body):
    head = "async def flow(x, path: Path, stamper: 'Stamper'):\n"
    imports = "import asyncio, json, os, threading\nfrom time import time as clock\n"
    names = globals() | {"LAZY": Explosive()}
    return compiled(imports + head + textwrap.indent(body, "    "), names)


@pytest.mark.parametrize(
    ("body", "call"),
    [
        ("clock()", "time.time"),
        ("dt.datetime.now(dt.UTC)", "datetime.now"),
        ("alias = time\nalias.sleep(1)", "time.sleep"),
        ("[uuid.uuid4() for _ in x]", "uuid.uuid4"),
        ("[time for time in x]\ntime.time()", "time.time"),
        ("sorted(x, key=lambda _: random.random())", "random.random"),
        ("list(map(open, x))", "open"),
        ("async def inner():\n    time.sleep(1)\nawait inner()", "time.sleep"),
        ("import os.path as p\np.exists(x)", "os.path.exists"),
        ("by_way_of_another()", "time.time"),
        ("cached_stamp()", "time.time"),
        ("with timed(): pass", "time.perf_counter"),
        ("with Stopwatch(): pass", "time.monotonic"),
        ("roll()", "random.randint"),
        ("STAMPER.stamp()", "time.time"),
        ("STAMPER.age", "time.time"),
        ("STAMPER()", "time.time"),
        ("Stamper().by_way_of_self()", "time.time"),
        ("made = Stamper()\nmade.stamp()", "time.time"),
        ("(Stamper()\n    .stamp())", "time.time"),
        ("stamper.stamp()", "time.time"),
        ("Stamper.by_way_of_cls()", "time.time"),
        ("StampedAtBirth()", "time.time"),
        ("Ticket('a')", "uuid.uuid4"),
        ("Ticket(title=x)", "uuid.uuid4"),
        ("Receipt()", "datetime.now"),
        ("await stamping_workflow()", "time.time"),
        ("random.Random().random()", "random.Random"),
        ("threading.Thread(target=x)", "threading.Thread"),
        ("Path(x).exists()", "Path.exists"),
        ("path.unlink()", "Path.unlink"),
        ("(path / x).stat()", "Path.stat"),
        ("(FOLDER / 'a' / x).mkdir()", "Path.mkdir"),
        ("x.parent.write_text('a', encoding='utf8')", "Path.write_text"),
    ],
)
def test_a_call_is_found_however_it_is_reached(body, call):
    assert f"{call} at " in (scan(flow_of(body)) or "")


@pytest.mark.parametrize(
    "body",
    [
        "await stamping_step()",
        "await tarry.start(stamping_workflow)",
        "tarry.now(), tarry.random().random(), tarry.uuid4(), tarry.time_ns()",
        "await asyncio.sleep(1); asyncio.get_running_loop().time()",
        "random.Random(7).choice(x), random.Random(x=7), random.Random(*x)",
        "time.gmtime(0), time.strftime('%Y', x), dt.time(1), datetime.fromisoformat(x)",
        "uuid.UUID(x), uuid.uuid5(uuid.NAMESPACE_URL, x)",
        "logging.getLogger('app').info(x); tarry.logger.info(x); print(x)",
        "json.dumps(x), re.compile(x), os.path.join(x, x), x.replace('a', 'b')",
        "(path / 'a').with_suffix('.txt').name, Path(x).parts",
        "time = x\ntime.time()",
        "open = x\nopen()",
        "[open() for open in x]",
        "made = Stamper()\nmade = x\nmade.stamp()",
        "x.open(), x.now(), x.random(), x.sleep(), x.exists()",
        "x.read_bytes + x.write_bytes",
        "isinstance(x, (threading.Thread, StampedAtBirth, Ticket))",
        "await Ticket.wait(token=x)",
        "Ticket('a', x), Ticket('a', id=x), Ticket(**x), Receipt(When=x)",
        "match x:\n    case Ticket(title=title): print(title)",
        "STAMPER.harmless(), Stamper().harmless()",
        "ping(3)",
        "LAZY.setting, LAZY(), LAZY / 2",
        "from .random import choice\nchoice(x)",
        "not_defined_yet()",
    ],
)
def test_ordinary_code_raises_no_alarm(body):
    assert scan(flow_of(body)) is None


def test_an_annotation_that_cannot_be_evaluated_does_not_stop_the_check():
    hint = "time.NoSuchName" if sys.version_info >= (3, 14) else "'time.NoSuchName'"
    assert "time.time at" in scan(compiled(f"import time\nasync def flow(x: {hint}): time.time()"))


def test_a_decorator_around_the_workflow_is_checked():
    assert "time.perf_counter at" in scan(timing(flow_of("pass")))


def test_a_helper_in_another_module_is_named_by_its_own_file(tmp_path, monkeypatch):
    (tmp_path / "ledger_helpers.py").write_text("import time\ndef stamp():\n    time.time()")
    monkeypatch.syspath_prepend(tmp_path)
    flow = compiled("import ledger_helpers\nasync def flow():\n    ledger_helpers.stamp()")
    del sys.modules["ledger_helpers"]
    assert f"at {tmp_path / 'ledger_helpers.py'}:3," in scan(flow)


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_installed_libraries_are_not_searched(folder):
    library = {"time": time, "__name__": "library"}
    exec(compile("def log(): time.time()", f"/opt/{folder}/library.py", "exec"), library)
    assert scan(compiled("async def flow(): log()", library)) is None


async def test_a_run_fails_before_its_first_step_for_a_call_in_a_later_branch(wf, worker):
    ran = []

    @wf.step
    async def charge():
        ran.append("charge")

    @wf.workflow
    async def flow():
        await charge()
        await Ticket.wait("never")
        return stamp()

    async with worker():
        run = await tarry.start(flow)
        with pytest.raises(tarry.WorkflowRunFailedError) as failed:
            await result(run)
        assert await types(run) == ["run_created", "run_started", "run_failed"]
    assert type(failed.value.error) is tarry.NondeterminismError
    assert f"time.time at {__file__}:{stamp.__code__.co_firstlineno + 1}," in str(failed.value)
    assert ran == []


async def test_a_forbidden_call_never_first_fails_a_replay(worker):
    def deploy(helper):
        wf = tarry.Workflows()

        @wf.workflow
        async def flow():
            helper()
            return (await Ticket.wait("t")).title

        return wf, flow

    before, flow = deploy(lambda: None)
    async with worker(before):
        run = await tarry.start(flow)
        await tarry.get_hook_by_token("t", wait=10)
    async with worker(deploy(stamp)[0]):
        await Ticket("done").resume("t")
        assert await result(run) == "done"


async def test_modules_are_shared_and_print_and_logging_work(wf, worker, capsys, caplog):
    @wf.workflow
    async def flow():
        print("printed")
        logging.getLogger("app").warning("logged")
        return id(STAMPER)

    async with worker():
        assert await result(await tarry.start(flow)) == id(STAMPER)
    assert capsys.readouterr().out == "printed\n"
    assert caplog.messages == ["logged"]
