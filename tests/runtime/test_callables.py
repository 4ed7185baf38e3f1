"""Steps that are methods, partials, objects, or under decorators; and definitions made again."""

import asyncio
import enum
import functools
import inspect
import time
from dataclasses import dataclass

import pytest
from pydantic import SecretStr

import tarry
from tarry.operating import timeline
from tests.codec.samples import Line
from tests.support.waiting import result, until_logged


async def outcome(worker, flow, *args):
    async with worker():
        return await result(await tarry.start(flow, *args))


def around(change):
    def decorate(function):
        @functools.wraps(function)
        async def wrapper(*args, **kwargs):
            return await change(function, *args, **kwargs)

        return wrapper

    return decorate


def unwrapped(function):
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


class Session:
    pass


async def test_a_decorator_gets_the_arguments_as_they_were_spelt(wf, worker):
    async def report(function, *args, **kwargs):
        return repr(args), repr(kwargs), await function(*args, **kwargs)

    @wf.step(max_retries=0)
    @around(report)
    async def price(line: Line, times: int = 1, *rest: int, **more: Line) -> int:
        return line.count * times

    @wf.workflow
    async def flow():
        with pytest.raises(tarry.TypeValidationError, match="argument times"):
            await price(Line("a"), "many")
        return [await price({"sku": "a"}, times="2"), await price(Line("a"), 3, 4, gift=Line("b"))]

    assert await outcome(worker, flow) == [
        (repr((Line("a"),)), repr({"times": 2}), 2),
        (repr((Line("a"), 3, 4)), repr({"gift": Line("b")}), 3),
    ]


async def test_a_decorator_may_supply_arguments_or_keep_some(wf, worker):
    first = around(lambda function, *args, **kwargs: function(Session(), *args, **kwargs))
    named = around(lambda function, *args, **kwargs: function(*args, session=Session(), **kwargs))
    keeps = around(lambda function, *args, label, **kwargs: function(*args, **kwargs))

    @wf.step
    @first
    async def typed(session: Session, line: Line, note: str = "") -> str:
        return line.sku + note

    @wf.step
    @first
    async def untyped(session, number: int, code: str = ""):
        return number, code

    @wf.step
    @named
    async def by_name(line: Line, session: Session) -> int:
        return line.count

    @wf.step
    @keeps
    async def labelled(line: Line) -> Line:
        return line

    @wf.workflow
    async def flow():
        return [
            *(await typed(Line("a")), await typed(Line("a"), "!"), await typed({"sku": "b"})),
            *(await untyped(5, "7"), await by_name(Line("a", 2))),
            (await labelled(Line("c"), label="x")).sku,
        ]

    assert await outcome(worker, flow) == ["a", "a!", "b", (5, "7"), 2, "c"]


async def test_an_argument_is_never_converted_for_a_parameter_that_it_may_not_be_for(wf, worker):
    named = around(lambda function, *args: function(*args, session=Session()))
    passes = around(lambda function, *args: function(*args))

    def for_tenant(function):
        @functools.wraps(function)
        async def wrapper(tenant, *args):
            return tenant, await function(*args)

        return wrapper

    @wf.step
    @named
    async def ship(zip_code, count: int, line: Line, session):
        return zip_code, count, line.sku

    @wf.step
    @passes
    async def echo(n: int, tenant: str = ""):
        return tenant, n

    @wf.step
    @around(lambda function, *args: function(7, *args))
    async def locate(tenant: int, zip_code: str, country: str = "US"):
        return zip_code

    @wf.step
    @passes
    async def plus(n: int, more: int = 0):
        return n + more

    @wf.step
    @for_tenant
    async def add(n: int, more: int = 0):
        return n + more

    @wf.workflow
    async def flow():
        with pytest.raises(tarry.TypeValidationError, match="argument n"):
            await echo("many", "acme")
        assert [await locate("02134", "US"), await locate("x"), await plus("3")] == [
            "02134",
            "x",
            3,
        ]
        return [await ship("01234", 2, Line("a")), await add("007", 3), await add("acme", 3, 4)]

    assert await outcome(worker, flow) == [("01234", 2, "a"), ("007", 3), ("acme", 7)]


async def test_a_secret_is_masked_where_a_decorator_leaves_its_place_in_doubt(wf, worker):
    @wf.step
    @around(lambda function, *args, dry=False: function("acme", *args))
    async def log_in(tenant: str, key: SecretStr, remember: bool = False) -> dict[int, SecretStr]:
        return {"not a number": key}

    @wf.step
    @around(lambda function, *args, dry: function(*args))
    async def check(key: SecretStr, line: Line) -> str:
        return key.get_secret_value()[0] + line.sku

    @wf.workflow
    async def flow():
        return len(await log_in("hunter2")), await check("hunter2", {"sku": "a"}, dry=True)

    async with worker():
        assert await result(run := await tarry.start(flow)) == (1, "ha")
        assert "hunter2" not in repr([timeline.describe(each) for each in await run.events()])


async def test_a_method_keeps_its_object_under_any_decorator(wf, worker):
    class Counted:
        def __init__(self, function):
            functools.update_wrapper(self, function)

        def __get__(self, instance, owner):
            return functools.partial(self, instance)

        def __call__(self, *args):
            return self.__wrapped__(*args)

    class Shop:
        rate = 2

        @wf.step
        @functools.lru_cache  # noqa: B019
        def cached(self, n: int) -> int:
            return self.rate * n

        @wf.step
        @Counted
        def counted(self, n: int) -> int:
            return self.rate + n

        @wf.step
        @unwrapped
        async def hidden(self, n):
            return self.rate - n

        @wf.step
        @staticmethod
        def half(n: int) -> int:
            return n // 2

        with pytest.raises(tarry.UsageError, match="Put @classmethod above"):
            wf.step(classmethod(print))

    @wf.workflow
    async def flow():
        shop = Shop()
        return [await each(6) for each in (shop.cached, shop.counted, shop.hidden, shop.half)]

    assert await outcome(worker, flow) == [12, 8, -4, 3]


async def test_a_class_or_a_built_in_function_is_a_step(wf, worker):
    make, clock = wf.step(Line), wf.step(time.time)

    @wf.workflow
    async def flow() -> tuple[Line, float]:
        return await make("a", "2"), await clock()

    began = time.time()
    line, then = await outcome(worker, flow)
    assert line == Line("a", 2) and began <= then


async def test_partials_and_objects_keep_their_annotations(wf, worker):
    async def relabel(prefix: "str", line: "Line", *, count: "int") -> "Line":
        return Line(prefix + line.sku, count)

    class Doubler:
        name = "not the step's"

        async def __call__(self, line: "Line") -> "Line":
            return Line(line.sku, 2 * line.count)

    green = wf.step(name="green")(functools.partial(relabel, "green ", count=2))
    double = wf.step(name="double", cancellable=True)(Doubler())

    @wf.workflow
    async def flow() -> Line:
        return await double(await green(Line("tea")))

    assert await outcome(worker, flow) == Line("green tea", 4)
    assert double.name == "double"


async def test_a_method_gets_the_bodys_own_object_while_the_body_is_kept(wf, worker):
    class Mailer:
        def __init__(self):
            self.is_open = True
            self.session = Session()

        @wf.step(max_retries=0)
        async def send(self, line: Line) -> str:
            await asyncio.sleep(0.02)  # long enough for an idle body to be dropped
            return f"{type(self).__name__} {line.sku} {self.is_open}"

        @wf.step
        def render(this, n: int) -> int:
            return n + this.is_open

        @classmethod
        @wf.step
        async def kind(cls) -> str:
            return cls.__name__

        @staticmethod
        @wf.step
        async def half(n: int) -> int:
            return n // 2

    class Polite(Mailer):
        async def greet(self):
            return await super().send(Line("hello"))

    @wf.workflow
    async def flow():
        mailer = Polite()
        try:
            sent = [await mailer.greet(), await Mailer.send(mailer, Line("bye"))]
            return *sent, await mailer.render("1"), await mailer.kind(), await mailer.half(4)
        finally:
            mailer.is_open = False

    async with worker():
        run = await tarry.start(flow)
        assert await result(run) == ("Polite hello True", "Polite bye True", 2, "Polite", 2)
        starts = [event for event in await run.events() if event.type == "step_started"]
        assert not any(b"self" in event.arguments for event in starts)
    assert await Mailer().send(Line("plain")) == "Mailer plain True"


def test_a_step_that_is_only_kept_in_a_class_is_not_bound(wf):
    @wf.step
    def half(n: int) -> int:
        return n // 2

    class Steps:
        halve = half

    assert Steps().halve(4) == 2


def test_inspect_tells_an_async_step_from_a_plain_one(wf):
    async def waits(n: int):
        """Its own words."""

    def blocks(n: int):
        pass

    class Object:
        async def __call__(self, n: int):
            pass

    asynchronous = [wf.step(waits), wf.step(name="object")(Object()), wf.workflow(waits)]
    asynchronous.append(wf.step(name="partial")(functools.partial(waits)))
    assert all(map(inspect.iscoroutinefunction, asynchronous))
    assert not inspect.iscoroutinefunction(wf.step(blocks))
    assert {str(inspect.signature(each)) for each in asynchronous} == {"(n: int)"}
    assert asynchronous[0].__doc__ == "Its own words."


CELL = """
@wf.step
async def answer():
    return {}

@wf.workflow
async def flow():
    return await answer() + {}
"""


async def test_a_cell_that_runs_again_replaces_its_definitions_in_an_open_worker(wf, worker):
    notebook = {"wf": wf, "__name__": "notebook"}
    exec(CELL.format(1, 10), notebook)
    async with worker():
        assert await result(await tarry.start(notebook["flow"])) == 11
        exec(CELL.format(2, 20), notebook)
        assert await result(await tarry.start(notebook["flow"])) == 22


MODULE = """
import dataclasses, time, tarry

@dataclasses.dataclass
class Order:
    cents: int

@dataclasses.dataclass
class Go(tarry.BaseHook):
    pass

@wf.step
async def book(order: Order) -> int:
    return order.cents

def pick():
    return time.time()

@wf.workflow
async def flow():
    order = Order(5)
    await Go.wait("go")
    return await book(order)

@wf.workflow
async def unsteady():
    return pick()
"""


async def test_a_waiting_run_goes_on_with_the_classes_of_a_reloaded_module(wf, worker):
    exec(MODULE, module := {"wf": wf, "__name__": __name__})
    async with worker():
        await until_logged(run := await tarry.start(module["flow"]), "hook_created")
        exec(MODULE, module)
        await module["Go"]().resume("go")
        assert await result(run) == 5


async def test_a_later_cell_can_mend_a_helper(wf, worker):
    exec(MODULE, notebook := {"wf": wf, "__name__": __name__})
    async with worker():
        with pytest.raises(tarry.WorkflowRunFailedError, match="NondeterminismError"):
            await result(await tarry.start(notebook["unsteady"]))
        exec("def pick(): return 4", notebook)
        assert await result(await tarry.start(notebook["unsteady"])) == 4


def test_any_other_duplicate_is_refused(wf):
    def define(n):
        @wf.step
        async def made():
            return n

    def make(n):
        return lambda: n

    def under_a_decorator_without_wraps():
        @wf.step
        @unwrapped
        async def one():
            pass

        @wf.step
        @unwrapped
        async def other():
            pass

    exec(CELL.format(1, 1), {"wf": wf, "__name__": "one"})
    attempts = [
        lambda: exec(CELL.format(1, 1), {"wf": wf, "__name__": "another"}),
        lambda: exec(2 * CELL.format(1, 1), {"wf": tarry.Workflows(), "__name__": "twice"}),
        lambda: [define(n) for n in range(2)],
        lambda: [wf.step(name="each")(make(n)) for n in range(2)],
        under_a_decorator_without_wraps,
    ]
    for attempt in attempts:
        with pytest.raises(tarry.UsageError, match="already a step"):
            attempt()


class Reason(enum.Enum):
    FUNDS = "funds"


@dataclass(frozen=True)
class Declined(tarry.FatalError):
    reason: Reason


@dataclass(frozen=True, slots=True)
class Busy(Exception):
    seconds: int


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_frozen_exception_passes_like_any_other(wf, worker, is_async):
    def blocks(is_fatal: bool):
        raise Declined(Reason.FUNDS) if is_fatal else Busy(3)

    async def waits(is_fatal: bool):
        blocks(is_fatal)

    charge = wf.step(max_retries=0, timeout=20)(waits if is_async else blocks)

    @wf.workflow
    async def flow():
        try:
            await charge(False)
        except tarry.FatalError as error:
            assert error.__cause__ == Busy(3)
        await charge(True)

    with pytest.raises(tarry.WorkflowRunFailedError) as failed:
        await outcome(worker, flow)
    assert failed.value.error == Declined(Reason.FUNDS)
    with pytest.raises(Declined):
        await charge(True)


async def test_a_bad_call_is_a_public_error(wf, worker):
    @wf.step
    async def half(n: int):
        pass

    @wf.workflow
    async def flow():
        await half()

    with pytest.raises(tarry.WorkflowRunFailedError, match="ArgumentError: half") as failed:
        await outcome(worker, flow)
    assert type(failed.value.error) is tarry.ArgumentError
