"""A mistake is refused on the line that makes it, with its cause."""

import pytest

import tarry


async def nothing() -> None: ...


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "61 * * * *"}, "no cron line: Bad minute"),
        ({"cron": "* * *"}, "no cron line: Wrong number of fields"),
        ({"cron": ""}, "no cron line"),
        ({"cron": "0 0 30 2 *"}, "no cron line: Bad day-of-month"),
        ({"cron": "*/0 * * * *"}, "no cron line: Bad minute"),
        ({"cron": "@reboot"}, "no cron line"),
        ({"cron": "0 9 * * *", "timezone": "Europe/Atlantis"}, "'Europe/Atlantis' is no known"),
        ({"cron": "0 9 * * *", "timezone": "Europe"}, "no known time zone"),
        ({"cron": "0 9 * * *", "timezone": "../UTC"}, "no known time zone"),
        ({"timezone": "UTC"}, "a timezone but no cron line"),
    ],
)
def test_a_bad_schedule(wf, options, cause):
    with pytest.raises(ValueError, match=cause):
        wf.workflow(**options)(nothing)
    assert wf.workflows == {}


def test_a_scheduled_workflow_that_needs_an_argument(wf):
    with pytest.raises(ValueError, match="needs a default for 'day'"):

        @wf.workflow(cron="@daily")
        async def report(day: str) -> None: ...


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rate": "100"}, "no rate"),
        ({"rate": 100}, "no rate"),
        ({"rate": "5/fortnight"}, "unknown unit 'fortnight'"),
        ({"rate": "0/s"}, "above zero"),
        ({"rate": "5/0s"}, "above zero"),
        ({"concurrency": 0}, "concurrency must be a whole number from 1"),
        ({"concurrency": True}, "concurrency must be a whole number from 1"),
        ({"max_retries": -1}, "max_retries must be"),
        ({"timeout": 0}, "above zero"),
        ({"backoff": "soon"}, "no duration"),
    ],
)
def test_a_bad_step_option(wf, options, cause):
    with pytest.raises(ValueError, match=cause):
        wf.step(**options)(nothing)
    assert wf.steps == {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": ""}, "start key is empty"),
        ({"key": "é" * 513}, "start key has 1,026 bytes"),
        ({"key": "a\0b"}, "NUL"),
        ({"key": 17}, "must be a str, not int"),
        ({"delay": "tomorrow"}, "no duration"),
        ({"timeout": "3 months"}, "unknown unit 'months'"),
        ({"attributes": {"a": 1}}, "'a' must be a str, not int"),
        ({"attributes": {"a": None}}, "'a' must be a str, not NoneType"),
        ({"attributes": {1: "a"}}, "attribute key must be a str"),
        ({"attributes": {"": "a"}}, "0 characters"),
        ({"attributes": {"k" * 257: "a"}}, "257 characters; the limit is 1 to 256"),
        ({"attributes": {"a": "é" * 129}}, "258 bytes; the limit is 256"),
        ({"attributes": {"$a": "a"}}, "reserved"),
        ({"attributes": {str(n): "" for n in range(65)}}, "65 attributes; the limit is 64"),
        ({"attributes": ["a=b"]}, "attributes must be a mapping"),
    ],
)
def test_a_bad_start_option(wf, options, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        wf.workflow(nothing).with_options(**options)


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        ({"status": "done"}, "'done' is no status"),
        ({"limit": -1}, "limit must be"),
        ({"key": ""}, "start key is empty"),
        ({"attributes": {"a": 1}}, "must be a str"),
        ({"attributes": "a=b"}, "attributes must be a mapping"),
        ({"workflow": nothing}, "workflow name must be a str"),
        ({"after": "nobody"}, "no run 'nobody'"),
        ({"after": 3}, "run id must be a str"),
    ],
)
async def test_a_bad_filter(sqlite_store, filters, cause):
    async with tarry.connect(sqlite_store):
        with pytest.raises(tarry.TarryError, match=cause):
            await anext(tarry.list_runs(**filters))


async def test_calls_outside_a_run():
    with pytest.raises(RuntimeError, match="from a workflow or a step"):
        await tarry.set_attributes(a="b")
    with pytest.raises(RuntimeError, match="only in a workflow or a step"):
        tarry.get_writable()
    with pytest.raises(RuntimeError, match=r"patched\(\) works only in a running workflow"):
        tarry.patched("x")
    with pytest.raises(RuntimeError, match=r"continue_as_new\(\) works only in a running workflow"):
        await tarry.continue_as_new()
