"""A store and logs that the first release wrote."""

import pytest

import tarry
import tarry.testing
from tarry.codec import comparing, failures, wire
from tarry.codec.typed import Codec
from tarry.model.choices import Choices, Pin
from tarry.model.failure import Failure
from tarry.worker.steps.outcomes import StepInterruptedError
from tests.fixtures import format_1, format_1_values
from tests.fixtures.format_1 import Note
from tests.support.composing import failure
from tests.support.older import make_format_1
from tests.support.waiting import result


@pytest.fixture
async def old_store(blank_store):
    await make_format_1(blank_store)
    return blank_store


async def test_exported_logs_replay():
    assert format_1.LOGS.read_text().count("\n") == 9
    await tarry.testing.replay(format_1.wf, format_1.LOGS)


async def test_inputs_that_are_now_encoded_otherwise_still_replay():
    await tarry.testing.replay(format_1_values.wf, format_1_values.LOGS)


@pytest.mark.parametrize(
    ("name", "other"), [("undeclared keys", {"role": "tool"}), ("bound", [1, 3])]
)
async def test_a_changed_input_still_diverges_from_format_1(monkeypatch, name, other):
    monkeypatch.setitem(format_1_values.INPUTS, name, (None, lambda: other))
    with pytest.raises(tarry.ReplayDivergenceError, match=name):
        await tarry.testing.replay(format_1_values.wf, format_1_values.LOGS)


def test_a_repeat_matches_a_payload_that_format_1_stored_unconverted():
    Line = format_1_values.Line
    stored, codec = wire.pack({"price": 3, "colour": "red"}), Codec(Line)
    assert comparing.same_payload(stored, codec.encode(Line(3)))
    assert not comparing.same_payload(stored, codec.encode(Line(4)))


def test_format_1s_error_for_a_bad_call_comes_back_under_its_public_name():
    stored = Failure("tarry.codec.signature", "_BadCall", "step(): too many arguments", "")
    assert type(failures.restore(stored)) is tarry.ArgumentError


async def test_stored_runs_replay_and_finish(old_store):
    async with tarry.Worker(format_1.wf, old_store):
        runs = {
            each.key: tarry.get_run(each.run_id) async for each in tarry.list_runs() if each.key
        }
        await tarry.deliver(format_1.DATABASE.with_suffix(".message").read_bytes())
        await Note("sent while down").resume("unread", resume_id="unread")  # a true repeat
        await Note("from the child").resume("child")
        await Note("go").resume((await runs["seeded"].attributes())["token"])
        assert await Note("first").ask("continued", resume_id="first") == 0
        assert await Note("second").ask("continued") == 1

        assert {key: await result(run) for key, run in runs.items()} == {
            "finished": format_1.VALUES,
            "unread": "sent while down",
            "carried": "carried",
            "held": "posted early",
            "seeded": True,
            "parent": "from the child, completed",
            "continued": ["first", "second"],
            "interrupted": 2,
        }
        assert await tarry.start(format_1.finished.with_options(key="finished")) == runs["finished"]
        assert [chunk async for chunk in runs["finished"].readable()] == ["echoed"]
        assert [info.key async for info in tarry.list_runs(attributes={"stage": "done"})] == [
            "finished"
        ]


async def test_a_log_says_where_the_newer_format_begins_also_when_it_is_retried(old_store):
    broken = tarry.Workflows()

    @broken.workflow
    async def waiting(token: str) -> str:
        await format_1.waiting(token)
        raise KeyError

    def formats(log):
        return [(event.type, event.format) for event in log if hasattr(event, "format")]

    async with tarry.Worker(broken, old_store):
        (info,) = [each async for each in tarry.list_runs(key="carried")]
        run, fresh = tarry.get_run(info.run_id), await tarry.start(waiting, "fresh")
        await Note("x").resume("carried")
        await failure(run)
        assert (await run.events())[4].type == "format_changed"  # after the four of the fixture
        assert formats(await fresh.events()) == [("run_created", 2)]
    async with tarry.Worker(format_1.wf, old_store):
        await run.retry()
        assert await result(run) == "x"
        assert formats(await run.events()) == [("run_created", 1), ("format_changed", 2)]


def test_a_setting_that_format_1_pinned_among_the_patches_is_still_pinned():
    stored = Choices.stored(["a patch", "webhook_url\x003\x001\x00https://old.example"], [])
    assert stored == Choices(("a patch",), (Pin("webhook_url", 3, "https://old.example"),))


def test_an_error_of_tarrys_own_is_found_in_the_module_that_it_has_moved_to():
    stored = Failure("tarry.actors.attempt", "StepInterruptedError", "cut off", "")
    assert type(failures.restore(stored)) is StepInterruptedError
